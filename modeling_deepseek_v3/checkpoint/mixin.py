"""`from_pretrained` and `save_pretrained` for the published layout."""

from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.loading_report import LoadStateDictInfo

from ..architecture import Fp8Format
from ..configuration import DeepseekV3Config, as_dict
from ..errors import CheckpointError, UnsupportedError
from ..layers.linear import Linear
from ..layers.mtp import MtpLayer
from .loading import Precision, assign, select_tensors
from .reading import StoredTensor, read_shards
from .saving import staged
from .tensors import layer_of

_HUB_ARGUMENTS = ("cache_dir", "force_download", "proxies", "local_files_only", "token", "revision", "subfolder")
# Transformers has no argument that reaches from `from_pretrained` to the loader.
_precision: ContextVar[Precision] = ContextVar("precision")


class CheckpointMixin(PreTrainedModel):
    """Transformers finds the files and builds the model. We check the tensors and map them."""

    config: DeepseekV3Config
    _head_name: str | None = None

    def __init__(self, config: DeepseekV3Config) -> None:
        super().__init__(config)
        self.precision = Precision()
        # Stored MTP layers wait here, outside the module tree, so that nothing moves, adapts or trains them unasked.
        self.dormant_mtp: dict[str, Tensor] = {}

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        config = cls._own_config(pretrained_model_name_or_path, kwargs)
        stored, requested = config.quantization, as_dict(kwargs.get("quantization_config"))
        if config.fp8 and requested and not Fp8Format.from_dict(requested):
            raise UnsupportedError("quantization_config names another method than the checkpoint's FP8: convert it")
        # Transformers' FP8 quantizer must not see FP8: it would replace our modules, or expand the weights.
        precision = Precision(config.fp8 or Fp8Format())
        if config.fp8:
            del config.quantization_config
        if requested and (fp8 := Fp8Format.from_dict(requested)):
            del kwargs["quantization_config"]
            dequantize, keep_plain = bool(requested.get("dequantize")), requested.get("modules_to_not_convert") or ()
            target = None if dequantize else Fp8Format.from_dict(stored) or fp8
            precision = Precision(target or precision.stored, target, dequantize, tuple(keep_plain))

        kwargs["use_safetensors"] = True  # never unpickle
        token = _precision.set(precision)
        try:
            loaded = super().from_pretrained(pretrained_model_name_or_path, *args, config=config, **kwargs)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            if kwargs.get("_from_pipeline"):  # which would answer by silently loading the stock class
                raise CheckpointError(f"{pretrained_model_name_or_path}: {error}") from error
            raise
        finally:
            _precision.reset(token)

        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if any(isinstance(module, Linear) and module.weight_scale_inv is not None for module in model.modules()):
            model.config.quantization_config = stored if Fp8Format.from_dict(stored) else precision.stored.to_dict()
            if precision.keep_plain:
                model.config.quantization_config["modules_to_not_convert"] = list(precision.keep_plain)
        return loaded

    @classmethod
    def _own_config(cls, source: Any, kwargs: dict[str, Any]) -> DeepseekV3Config:
        """A copy of the config that the call means. Takes it, and the fields that override it, out of `kwargs`."""
        config = kwargs.pop("config", None)
        if isinstance(config, PreTrainedConfig):
            config_class = type(config) if isinstance(config, DeepseekV3Config) else cls.config_class
            own = config_class.from_dict(config.to_dict())
            own._attn_implementation, own.output_attentions = config._attn_implementation, config.output_attentions
            return own
        hub = {name: kwargs[name] for name in _HUB_ARGUMENTS if name in kwargs}
        config = cls.config_class.from_pretrained(config or source, **hub)
        for name in [name for name in kwargs if hasattr(config, name)]:
            if name not in ("dtype", "torch_dtype", "quantization_config", "distributed_config"):
                setattr(config, name, kwargs.pop(name))
        return config

    @staticmethod
    def _load_pretrained_model(
        model: "CheckpointMixin", state_dict: Any, checkpoint_files: Any, load_config: Any, expected_keys: Any = None
    ) -> tuple[LoadStateDictInfo, Any]:
        source = load_config.pretrained_model_name_or_path
        is_adapter = expected_keys is not None
        if is_adapter or state_dict is not None or load_config.hf_quantizer is not None:
            info, index = PreTrainedModel._load_pretrained_model(
                model, state_dict, checkpoint_files, load_config, expected_keys
            )
            if not is_adapter and (missing := info.missing_keys - {"score.weight", *model.all_tied_weights_keys}):
                raise CheckpointError(f"{source}: {min(missing)} is missing")
            return info, index

        model.precision = _precision.get()
        stored = read_shards(checkpoint_files)
        trunk, mtp = select_tensors(stored, model.config.architecture, model.precision, model._head_name, source)
        if "score.weight" in trunk and trunk["score.weight"].shape != model.score.weight.shape:
            if not load_config.ignore_mismatched_sizes:
                raise CheckpointError(f"{source}: score.weight is not for num_labels={model.config.num_labels}")
            del trunk["score.weight"]
        model.dormant_mtp = _mapped(mtp)
        missing = set(assign(model, model._checkpoint_prefix, _mapped(trunk), model.precision))
        return LoadStateDictInfo(missing, set(), set(), [], {}, set()), None

    @property
    def _checkpoint_prefix(self) -> str:
        return "model" if self.base_model is self else ""

    def load_mtp(self) -> list[MtpLayer]:
        """The MTP layers. On the first call the stored ones join `layers`, after the last decoder layer."""
        layers, device = self.base_model.layers, self.base_model.norm.weight.device
        for index in sorted({layer_of(name) or 0 for name in self.dormant_mtp}):
            with torch.device("meta"):
                layer = MtpLayer(self.config, index).to(self.dtype)
            assign(layer, f"model.layers.{index}", self.dormant_mtp, self.precision)
            for own, trunks in self._shared_tables(layer):
                if torch.equal(own.weight, trunks.weight.cpu()):
                    own.weight = trunks.weight
            layers.append(layer.to(device).train(self.training))
        self.dormant_mtp = {}
        return list(layers[self.config.num_hidden_layers :])

    def add_mtp(self) -> MtpLayer:
        """Append a new, randomly initialized MTP layer that shares the model's embedding and head."""
        depth = len(self.load_mtp())
        self.config.num_nextn_predict_layers = depth + 1
        plain_config = self._own_config(None, {"config": self.config})
        plain_config.quantization_config = None  # FP8 cannot be trained
        with self.base_model.norm.weight.device:
            layer = MtpLayer(plain_config, self.config.num_hidden_layers + depth)
        layer.apply(self._init_weights).to(self.dtype)
        for own, trunks in self._shared_tables(layer):
            own.weight = trunks.weight
        self.base_model.layers.append(layer.train(self.training))
        return layer

    def _shared_tables(self, layer: MtpLayer) -> list[tuple[Any, Any]]:
        pairs = [
            (layer.embed_tokens, self.get_input_embeddings()),
            (layer.shared_head.head, self.get_output_embeddings()),
        ]
        return [(own, trunks) for own, trunks in pairs if trunks is not None]

    def save_pretrained(
        self,
        save_directory: str | Path,
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        push_to_hub: bool = False,
        max_shard_size: int | str = "5GB",
        variant: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Write the published layout, MTP included. Saving over the folder that the model came from is safe."""
        if not getattr(self, "_hf_peft_config_loaded", False):
            state_dict = self._published_tensors(self.state_dict() if state_dict is None else state_dict)
        self.config.__dict__.pop("auto_map", None)  # it names files of code, which are not saved
        if push_to_hub:
            kwargs.setdefault("repo_id", Path(save_directory).name)
        kwargs["save_original_format"] = False  # ours already are the original names
        with staged(Path(save_directory), variant) as scratch:
            super().save_pretrained(
                scratch, is_main_process, state_dict, push_to_hub, max_shard_size, variant=variant, **kwargs
            )

    def _published_tensors(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        prefix = "model." if self._checkpoint_prefix else ""
        tensors = dict(state_dict) | {name.removeprefix(prefix): tensor for name, tensor in self.dormant_mtp.items()}
        for name in tensors:  # MTP stores its own copies of the tables that it shares
            if name in state_dict and name.endswith(("embed_tokens.weight", "shared_head.head.weight")):
                tensors[name] = tensors[name].clone() if layer_of(prefix + name) is not None else tensors[name]
        return tensors


def _mapped(stored: dict[str, StoredTensor]) -> dict[str, Tensor]:
    return {name: tensor.map() for name, tensor in stored.items()}
