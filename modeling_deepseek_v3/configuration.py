"""The model's config: stock's, with every published field honoured, and written back under its published name."""

from typing import Any

import transformers
from transformers.activations import ACT2FN
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .architecture import Architecture, Fp8Format
from .errors import ConfigError

_FLOAT_FIELDS = ("routed_scaling_factor", "rms_norm_eps", "initializer_range")
_FLOAT_ROPE_FIELDS = ("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
# Fields of related architectures. Ignoring one would compute another function than the checkpoint's.
_FOREIGN_FIELDS = ("index_topk", "sliding_window", "mlp_bias")


class DeepseekV3Config(transformers.DeepseekV3Config):
    """Stock's fields, and the three that stock ignores."""

    model_type = "deepseek_v3"

    scoring_func: str = "sigmoid"
    topk_method: str = "noaux_tc"
    moe_layer_freq: int = 1

    def __setattr__(self, name: str, value: Any) -> None:
        # Published configs hold values that stock's strict types reject.
        if name in _FLOAT_FIELDS and type(value) is int:
            value = float(value)
        elif name in ("n_shared_experts", "num_nextn_predict_layers") and value is None:
            value = 0
        elif name == "q_lora_rank" and value == 0:
            value = None
        super().__setattr__(name, value)

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        rope = self.rope_parameters
        rope |= {name: float(rope[name]) for name in _FLOAT_ROPE_FIELDS if type(rope.get(name)) is int}
        self.check()

    def check(self) -> None:
        """Refuse, by name, a field that the model cannot honour."""
        _ = self.architecture, self.fp8
        if self.hidden_act not in ACT2FN:
            raise ConfigError(f"hidden_act is {self.hidden_act!r}, which Transformers does not know")
        if (rope_type := self.rope_parameters["rope_type"]) not in ("default", *ROPE_INIT_FUNCTIONS):
            raise ConfigError(f"rope_type is {rope_type!r}, but must be default, {', '.join(ROPE_INIT_FUNCTIONS)}")
        if self.rope_parameters.get("partial_rotary_factor", 1) != 1 and rope_type != "proportional":
            raise ConfigError("partial_rotary_factor must be 1: qk_rope_head_dim sets the rotary width")
        for name in _FOREIGN_FIELDS:
            if getattr(self, name, None):
                raise ConfigError(f"{name} is set, but DeepSeek-V3 has no such part")

    @property
    def architecture(self) -> Architecture:
        return Architecture.from_dict(vars(self))

    @property
    def quantization(self) -> dict[str, Any] | None:
        """`quantization_config` as a dictionary, however it was given."""
        return as_dict(getattr(self, "quantization_config", None))

    @property
    def fp8(self) -> Fp8Format | None:
        return Fp8Format.from_dict(self.quantization)

    def to_diff_dict(self) -> dict[str, Any]:
        """What config.json holds: the published names, which Transformers 4 and 5 and inference servers all read."""
        saved = super().to_diff_dict()
        rope = dict(saved.pop("rope_parameters"))
        saved["rope_theta"] = rope.pop("rope_theta")
        rope["type"] = rope.pop("rope_type")
        saved["rope_scaling"] = None if rope["type"] == "default" else rope
        if "dtype" in saved:
            saved["torch_dtype"] = saved.pop("dtype")
        for derived in ("head_dim", "qk_head_dim"):
            saved.pop(derived, None)
        return saved


def as_dict(quantization: Any) -> dict[str, Any] | None:
    return quantization if quantization is None or isinstance(quantization, dict) else quantization.to_dict()


# The Auto classes compare a config's class name with that of the model's config class, so the name must be the same.
KimiK2Config: Any = type("DeepseekV3Config", (DeepseekV3Config,), {"model_type": "kimi_k2", "__module__": __name__})
KimiK2Config.__qualname__ = "KimiK2Config"  # where pickle looks for it
