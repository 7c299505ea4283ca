"""`from_pretrained` for the published layout."""

import copy
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.peft import maybe_load_adapters
from transformers.utils.loading_report import LoadStateDictInfo

from ..architecture import Fp8Format
from ..configuration import DeepseekV3Config, as_dict
from ..errors import CheckpointError, ConfigError, DeepseekV3Error, UnsupportedError
from .loading import Precision, assign, select_tensors
from .reading import StoredTensor, read_shards
from .remote_code import at_repository
from .saving import SavingMixin
from .tensors import FP8, SCORE_HEAD
from .validation import as_published, with_stored_mtp

_HUB_ARGUMENTS = ("cache_dir", "force_download", "proxies", "local_files_only", "token", "revision", "subfolder")
# The config may have these attributes, but as arguments they are for `from_pretrained` itself.
_LOADING_ARGUMENTS = ("dtype", "torch_dtype", "quantization_config", "distributed_config", "fusion_config")
# Transformers has no argument that reaches from `from_pretrained` to the loader.
_precision: ContextVar[Precision] = ContextVar("precision")


class _GivenTensor(NamedTuple):
    """A tensor of a caller's `state_dict`, described as a stored one is."""

    tensor: Tensor
    shape: tuple[int, ...]
    dtype: str

    def map(self) -> Tensor:
        return self.tensor.detach().contiguous()


_Stored = Mapping[str, StoredTensor | _GivenTensor]


class CheckpointMixin(SavingMixin):
    """Transformers finds the files and builds the model. We check the tensors and map them."""

    _head_name: str | None = None

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        source = pretrained_model_name_or_path
        with _refusing(source):
            config = cls._own_config(source, kwargs)
            requested = as_dict(kwargs.get("quantization_config"))
            precision = Precision.choose(config.quantization, requested)
            # Transformers' FP8 quantizer must not see FP8: it would replace our modules, or expand the weights.
            if config.fp8:
                del config.quantization_config
            if Fp8Format.from_dict(requested):
                del kwargs["quantization_config"]
            kwargs |= {"use_safetensors": True, "trust_remote_code": False}  # never unpickle, or run a custom_generate
            kwargs.setdefault("use_kernels", False)  # the hub has none for our modules, and looking visits them all

            token = _precision.set(precision)
            try:
                return super().from_pretrained(source, *args, config=config, **kwargs)
            finally:
                _precision.reset(token)

    @classmethod
    def _own_config(cls, source: Any, kwargs: dict[str, Any]) -> DeepseekV3Config:
        """A copy of the config that the call means. Takes it, and the fields that override it, out of `kwargs`."""
        config = kwargs.pop("config", None)
        if isinstance(config, DeepseekV3Config):
            config = copy.deepcopy(config)
        elif isinstance(config, PreTrainedConfig):
            config = cls.config_class.from_dict(config.to_dict(), attn_implementation=config._attn_implementation)
        else:
            hub = {name: kwargs[name] for name in _HUB_ARGUMENTS if name in kwargs}
            _, base_model, _ = maybe_load_adapters(source, hub, **kwargs.get("adapter_kwargs") or {})
            config = cls.config_class.from_pretrained(config or base_model, **hub)
        for name in [name for name in kwargs if hasattr(config, name) and name not in _LOADING_ARGUMENTS]:
            setattr(config, name, kwargs.pop(name))
        return config

    @staticmethod
    def _load_pretrained_model(
        model: "CheckpointMixin", state_dict: Any, checkpoint_files: Any, load_config: Any, expected_keys: Any = None
    ) -> tuple[LoadStateDictInfo, Any]:
        if expected_keys is not None:  # an adapter
            from ..integrations.peft import load_adapter_tensors

            return load_adapter_tensors(model, state_dict, checkpoint_files, expected_keys), None
        source = load_config.pretrained_model_name_or_path
        if source is not None and not Path(source).exists() and hasattr(model.config, "auto_map"):
            model.config.auto_map = at_repository(model.config.auto_map, source)
        found: _Stored = read_shards(checkpoint_files, source) if state_dict is None else _described(state_dict)
        stored = as_published(found)
        architecture = with_stored_mtp(model.config.architecture, stored)
        model.config.num_nextn_predict_layers = architecture.num_nextn_predict_layers

        if load_config.hf_quantizer is None:
            return model._map_tensors(stored, load_config), None
        model._prepare_for_quantizer(stored, load_config)
        info, index = PreTrainedModel._load_pretrained_model(model, state_dict, checkpoint_files, load_config)
        if missing := info.missing_keys - {SCORE_HEAD, *model.all_tied_weights_keys}:
            raise CheckpointError(f"{source}: {min(missing)} is missing")
        info.unexpected_keys -= model.dormant_mtp.keys()
        return info, index

    def _map_tensors(self, stored: _Stored, load_config: Any) -> LoadStateDictInfo:
        source = load_config.pretrained_model_name_or_path or "state_dict"
        self.precision = precision = _precision.get()
        if unknown := self.config.quantization:
            method = unknown.get("quant_method")
            raise ConfigError(f"quantization_config.quant_method is {method!r}, which Transformers does not know")
        selected = select_tensors(stored, self.config.architecture, precision.format.block, self._head_name, source)
        if SCORE_HEAD in selected and selected[SCORE_HEAD].shape != self.score.weight.shape:
            if not load_config.ignore_mismatched_sizes:
                raise CheckpointError(
                    f"{source}: {SCORE_HEAD} is not for num_labels={self.config.num_labels}; "
                    "pass ignore_mismatched_sizes=True for a new head"
                )
            del selected[SCORE_HEAD]

        tensors = {name: tensor.map() for name, tensor in selected.items()}
        if load_config.disable_mmap:
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        self._remember_unusual_dtypes(tensors)
        self.dormant_mtp = {name: tensors.pop(name) for name in self._mtp_names(tensors)}
        missing = set(self._assign(self, "model" if self.base_model is self else "", tensors))
        self._describe_fp8({})
        return LoadStateDictInfo(missing, set(), set(), [], {}, set())

    def _assign(self, root: nn.Module, prefix: str, tensors: dict[str, Tensor]) -> Iterable[str]:
        """Subclasses that place or shard the model do so here, before any weight is read."""
        return assign(root, prefix, tensors, self.precision)

    def _prepare_for_quantizer(self, stored: _Stored, load_config: Any) -> None:
        """Transformers' loader runs the other quantization methods. It checks less, and drops MTP."""
        source = load_config.pretrained_model_name_or_path
        if not load_config.hf_quantizer.pre_quantized:
            if codes := next((name for name, tensor in stored.items() if tensor.dtype == FP8), None):
                raise UnsupportedError(f"{source}: {codes} is FP8, which only FP8 can load: convert it to BF16 first")
            select_tensors(stored, self.config.architecture, Fp8Format().block, self._head_name, source)
        self.dormant_mtp = {name: stored[name].map() for name in self._mtp_names(stored)}

    def _mtp_names(self, tensors: Mapping[str, object]) -> list[str]:
        prefixes = tuple(f"model.layers.{layer}." for layer in self.config.architecture.mtp_layers)
        return [name for name in tensors if name.startswith(prefixes) and not name.endswith("inv_freq")]


@contextmanager
def _refusing(source: object) -> Iterator[None]:
    """Name the file behind a bare error, and let out none that `pipeline` answers by loading the stock class.

    Nothing tells us whether `pipeline` is the caller.
    """
    try:
        yield
    except json.JSONDecodeError as error:
        raise CheckpointError(f"{source}: model.safetensors.index.json is not valid JSON: {error}") from error
    except KeyError as error:
        if error.args in (("metadata",), ("weight_map",)):
            raise CheckpointError(f"{source}: model.safetensors.index.json has no {error}") from error
        raise
    except torch.OutOfMemoryError:  # callers catch this one, and stock needs no less
        raise
    except OSError as error:
        raise CheckpointError(f"{source}: {error}") from error
    except (ValueError, TypeError, RuntimeError) as error:
        raise DeepseekV3Error(f"{source} cannot be loaded: {error}") from error


def _described(state_dict: Mapping[str, Tensor]) -> dict[str, _GivenTensor]:
    return {
        name: _GivenTensor(tensor, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
        for name, tensor in state_dict.items()
    }
