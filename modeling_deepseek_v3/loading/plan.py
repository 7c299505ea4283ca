"""The arguments of `from_pretrained`, read once."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedConfig
from transformers.core_model_loading import WeightRenaming
from transformers.integrations.peft import maybe_load_adapters
from transformers.utils import cached_file

from .. import integrations
from ..checkpoint.folder import read_json, refuse_interrupted
from ..checkpoint.hub import hub_arguments
from ..configuration import DeepseekV3Config, as_dict
from ..distributed.ranks import Ranks
from ..errors import CheckpointError, UnsupportedError
from ..formats import modelopt
from ..placement.request import Request
from .gguf_source import GgufSource
from .precision import Precision

# The config may have these attributes, but as arguments they are for `from_pretrained` itself.
_LOADING_ARGUMENTS = ("dtype", "torch_dtype", "quantization_config", "distributed_config", "fusion_config")


@dataclass(frozen=True)
class LoadPlan:
    """What to load, and how. Making one reads no weight, and refuses all that the arguments alone show to be wrong."""

    source: str | Path | None
    config: DeepseekV3Config
    precision: Precision | None  # None where another library's quantizer converts and places the weights
    placement: Request | None
    ranks: Ranks | None
    key_mapping: Mapping[str, str]
    overrides: Mapping[str, Any]  # the config's fields among the arguments
    arguments: Mapping[str, Any]  # those left to Transformers, which finds the files and builds the model
    gguf: GgufSource | None = None

    @classmethod
    def read(cls, config_class: type[DeepseekV3Config], source: Any, given: Mapping[str, Any]) -> Self:
        integrations.require("loading")
        arguments = dict(given)
        if gguf := GgufSource.take(source, arguments):
            gguf.supply_configs(config_class, arguments)
        elif source is not None:
            refuse_interrupted(Path(source, arguments.get("subfolder") or ""))
        before = dict(arguments)
        config = _take_config(config_class, source, arguments)
        overrides = {name: value for name, value in before.items() if name not in arguments and name != "config"}
        if (file := getattr(config, "transformers_weights", None) or "").endswith(".bin"):
            raise CheckpointError(f"transformers_weights names {file}, a pickle; only safetensors files are read")

        if source is not None and not (gguf or config.quantization):
            _read_side_file(config, source, arguments)

        ranks, placement = Ranks.take(arguments), None
        wanted = as_dict(arguments.get("quantization_config"))
        if gguf:
            precision: Precision | None = Precision.for_gguf(gguf.model.scheme, wanted)
        else:
            precision = Precision.choose(config.quantization, wanted)
        if precision:
            # Transformers' own quantizers and device maps would replace our modules, or copy the weights.
            config.__dict__.pop("quantization_config", None)
            arguments.pop("quantization_config", None)
            placement = None if ranks else Request.take(arguments)
        elif ranks:
            raise UnsupportedError("distributed_config does not support another library's quantization")
        if placement or given.get("distributed_config"):
            integrations.require("placement" if placement else "distributed")
        if arguments.pop("context", None) is not None:
            raise UnsupportedError("context reserves memory in a plan of ours, and so needs device_map or max_memory")

        arguments |= {"use_safetensors": True, "trust_remote_code": False}  # never unpickle, or run a custom_generate
        arguments.setdefault("use_kernels", False)  # the hub has none for our modules, and looking visits them all
        key_mapping = arguments.get("key_mapping") or {}
        return cls(source, config, precision, placement, ranks, key_mapping, overrides, arguments, gguf)

    def renamed(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """As in Transformers, each rule of `key_mapping` applies to what the rules before it gave."""
        names = list(stored)
        for pattern, replacement in self.key_mapping.items():
            rule = WeightRenaming(pattern, replacement)
            names = [rule.rename_source_key(name)[0] for name in names]
        renamed = dict(zip(names, stored.values(), strict=True))
        if len(renamed) < len(stored):
            raise CheckpointError(f"{self.source}: key_mapping gives several tensors the same name")
        return renamed


def _take_config(config_class: type[DeepseekV3Config], source: Any, arguments: dict[str, Any]) -> DeepseekV3Config:
    """A copy of the config that the call means. Takes it, and the fields that override it, out of `arguments`."""
    config = arguments.pop("config", None)
    if isinstance(config, DeepseekV3Config):
        config = copy.deepcopy(config)
    elif isinstance(config, PreTrainedConfig):
        config = config_class.from_dict(config.to_dict(), attn_implementation=config._attn_implementation)
    else:
        hub = hub_arguments(arguments)
        _, base_model, _ = maybe_load_adapters(source, hub, **arguments.get("adapter_kwargs") or {})
        config = config_class.from_pretrained(config or base_model, **hub)
    for name in [name for name in arguments if hasattr(config, name) and name not in _LOADING_ARGUMENTS]:
        setattr(config, name, arguments.pop(name))
    return config


def _read_side_file(config: DeepseekV3Config, source: Any, arguments: Mapping[str, Any]) -> None:
    hub = hub_arguments(arguments)
    _, base_model, _ = maybe_load_adapters(source, hub, **arguments.get("adapter_kwargs") or {})
    with suppress(OSError):  # seldom there
        path = cached_file(base_model, modelopt.SIDE_FILE, **hub)
        config.quantization_config = modelopt.entry_from_side_file(read_json(Path(path)))
