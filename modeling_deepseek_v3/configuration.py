"""The model's config: stock's, with every published field honoured, and written back under its published name."""

import copy
import math
from pathlib import Path
from typing import Any, Self

import transformers
from huggingface_hub.errors import StrictDataclassFieldValidationError
from transformers.activations import ACT2FN
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .architecture import MODEL_TYPES, Architecture, published_fields, with_implied_routing
from .auto_map import carry_over
from .errors import ConfigError
from .formats import Scheme, read_scheme

_FLOAT_FIELDS = ("routed_scaling_factor", "rms_norm_eps", "initializer_range")
_FLOAT_ROPE_FIELDS = ("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
# Fields of related architectures. Ignoring one would compute another function than the checkpoint's.
_FOREIGN_FIELDS = ("index_topk", "sliding_window", "attention_chunk_size", "mlp_bias")


class DeepseekV3Config(transformers.DeepseekV3Config):
    """Stock's fields, the three that stock ignores, and one of ours."""

    model_type = "deepseek_v3"

    scoring_func: str = "sigmoid"
    topk_method: str = "noaux_tc"
    moe_layer_freq: int = 1
    exact_activations: bool = False  # else a CPU rounds them to int8 where they meet integer weights

    def __setattr__(self, name: str, value: Any) -> None:
        # Published configs hold values that stock's strict types reject.
        if name in _FLOAT_FIELDS and type(value) is int:
            value = float(value)
        elif name in ("n_shared_experts", "num_nextn_predict_layers") and value is None:
            value = 0
        elif name == "exact_activations" and not isinstance(value, bool):
            raise ConfigError(f"{name} is {value!r}, but must be True or False")
        elif name == "q_lora_rank" and value == 0:
            value = None
        elif name == "rope_parameters" and vars(self).get("_post_init_done"):
            # New scaling keeps the checkpoint's base, which Transformers would reset.
            value = self._complete_rope({"rope_theta": self.rope_parameters["rope_theta"]} | (value or {}))
        try:
            super().__setattr__(name, value)
        except StrictDataclassFieldValidationError as error:
            raise ConfigError(f"{name} is {value!r}: {error.__cause__}") from None

    def __post_init__(self, **kwargs: Any) -> None:
        # Transformers completes these in place, and they are the caller's.
        self.rope_parameters: Any = copy.deepcopy(vars(self)["rope_parameters"])
        super().__post_init__(**copy.deepcopy(kwargs))
        self._complete_rope(self.rope_parameters)
        self.check()

    @staticmethod
    def _complete_rope(rope: dict[str, Any]) -> dict[str, Any]:
        rope.setdefault("rope_type", rope.get("type", "default"))
        rope |= {name: float(rope[name]) for name in _FLOAT_ROPE_FIELDS if type(rope.get(name)) is int}
        return rope

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, **kwargs: Any) -> Self:
        """Reads any `model_type` of the family, and keeps it."""
        fields, unused = cls.get_config_dict(pretrained_model_name_or_path, **kwargs)
        if not fields:
            raise ConfigError(f"{pretrained_model_name_or_path} has no config.json")
        if (model_type := fields.get("model_type", cls.model_type)) not in MODEL_TYPES:
            raise ConfigError(f"model_type is {model_type!r}, but must be one of {', '.join(MODEL_TYPES)}")
        return cls.from_dict(fields | {"name_or_path": pretrained_model_name_or_path}, **unused)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Self:
        return super().from_dict(with_implied_routing(config_dict), **kwargs)

    def check(self) -> None:
        """Refuse, by name, a field that the model cannot honour."""
        _ = self.architecture, self.scheme
        if self.hidden_act not in ACT2FN:
            raise ConfigError(f"hidden_act is {self.hidden_act!r}, which Transformers does not know")
        if self.is_heterogeneous:
            raise ConfigError("per_layer_config is set, but all layers of DeepSeek-V3 share one config")
        for name in _FOREIGN_FIELDS:
            if getattr(self, name, None):
                raise ConfigError(f"{name} is set, but DeepSeek-V3 has no such part")
        for name, value in (vars(self) | self.rope_parameters).items():
            if name in (*_FLOAT_FIELDS, *_FLOAT_ROPE_FIELDS) and not _is_amount(0 if value is None else value):
                raise ConfigError(f"{name} is {value!r}, but must be a finite number, and not negative")
        self._check_rope()

    def _check_rope(self) -> None:
        rope = self.rope_parameters
        rope_type, theta = rope["rope_type"], rope["rope_theta"]
        if not _is_amount(theta) or theta == 0:
            raise ConfigError(f"rope_theta is {theta!r}, but must be a positive number")
        if rope.get("partial_rotary_factor", 1) != 1 and rope_type != "proportional":
            raise ConfigError("partial_rotary_factor must be 1: qk_rope_head_dim sets the rotary width")
        self.head_dim = self.qk_rope_head_dim  # the width that Transformers' RoPE functions read
        if rope_type == "default":
            if rope.get("factor") not in (None, 1):
                raise ConfigError("rope_scaling has a factor, but no rope_type that uses it")
        elif rope_type not in ROPE_INIT_FUNCTIONS:
            raise ConfigError(f"rope_type is {rope_type!r}, but must be default, {', '.join(ROPE_INIT_FUNCTIONS)}")
        else:
            try:
                ROPE_INIT_FUNCTIONS[rope_type](self)
            except KeyError as error:
                raise ConfigError(f"rope_scaling lacks {error}, which {rope_type} needs") from None

    @property
    def architecture(self) -> Architecture:
        return Architecture.from_dict(vars(self))

    @property
    def quantization(self) -> dict[str, Any] | None:
        """`quantization_config` as a dictionary, however it was given."""
        return as_dict(getattr(self, "quantization_config", None))

    @property
    def scheme(self) -> Scheme | None:
        """The formats that `quantization_config` states. None if it is for another library's quantizer."""
        return read_scheme(self.quantization)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"model_type": self.model_type}

    def to_json_file(self, json_file_path: str | Path, use_diff: bool = True) -> None:
        """Also copies the code that `auto_map` names. An entry whose code is not to be found is left out."""
        saved = copy.copy(self)
        source = Path(self.name_or_path) if self.name_or_path else None
        if auto_map := carry_over(saved.__dict__.pop("auto_map", None) or {}, source, Path(json_file_path).parent):
            saved.auto_map = auto_map
        Path(json_file_path).write_text(saved.to_json_string(use_diff), encoding="utf-8")

    def to_diff_dict(self) -> dict[str, Any]:
        """What config.json holds."""
        fields = published_fields(super().to_diff_dict())
        return {name: value for name, value in fields.items() if value or name != "exact_activations"}


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def as_dict(quantization: Any) -> dict[str, Any] | None:
    if quantization is None or isinstance(quantization, dict):
        return quantization
    return quantization.to_dict() | ({"dequantize": True} if getattr(quantization, "dequantize", False) else {})


# The Auto classes compare a config's class name with that of the model's config class, so the name must be the same.
KimiK2Config: Any = type("DeepseekV3Config", (DeepseekV3Config,), {"model_type": "kimi_k2", "__module__": __name__})
KimiK2Config.__qualname__ = "KimiK2Config"  # where pickle looks for it
