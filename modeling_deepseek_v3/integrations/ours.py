"""Whether a call of a patched function concerns our model. Each test takes the call's arguments, and never raises."""

import json
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from ..checkpoint.gguf.config import ARCHITECTURE
from ..checkpoint.gguf.finding import find_metadata
from ..checkpoint.hub import hub_arguments
from ..configuration import DeepseekV3Config, KimiK2Config
from ..errors import DeepseekV3Error
from ..layers.linear import packed_keys
from ..training.routing import find_trunk

CONFIGS = {config.model_type: config for config in (DeepseekV3Config, KimiK2Config)}


def model(*args: Any, **kwargs: Any) -> bool:
    return find_trunk(_module_among(args, kwargs)) is not None


def sharded_model(*args: Any, **kwargs: Any) -> bool:
    """peft's models pass attribute look-ups on to ours."""
    return model(*args, **kwargs) and bool(getattr(_module_among(args, kwargs), "_sharding", None))


def distributed_model(*args: Any, **kwargs: Any) -> bool:
    holder = _module_among(args, kwargs)
    return sharded_model(holder) or (model(holder) and bool(getattr(holder, "_pipeline", None)))


def resized_gguf_model(*args: Any, **kwargs: Any) -> bool:
    trunk = find_trunk(_module_among(args, kwargs))
    return (size := getattr(trunk, "_gguf_vocab_size", None)) is not None and size != trunk.config.vocab_size


def packed_weight(*args: Any, **kwargs: Any) -> bool:
    return any(map(packed_keys, _module_among(args, kwargs).modules()))


def trainer(self: Any, /, *_: Any, **__: Any) -> bool:
    return model(self.model)


def auto_entry(_: Any, key: Any) -> bool:
    return key in (*CONFIGS, *CONFIGS.values())


def file(*args: Any, **kwargs: Any) -> bool:
    """A JSON file that our config class reads, that names our model type, or that lies beside a config that does."""
    *classes, path = *args, *kwargs.values()
    if any(cls in CONFIGS.values() for cls in classes):
        return True
    return (model_type_in(path) or model_type_in(Path(str(path)).with_name("config.json"))) in tuple(CONFIGS)


def gguf_file(cls: type, pretrained_model_name_or_path: Any = None, *_: Any, **options: Any) -> bool:
    """A GGUF file that our config class reads, that names our architecture, or that is too broken to name any."""
    if not options.get("gguf_file") or options.get("tokenizer_type"):
        return False
    if issubclass(cls, DeepseekV3Config):
        return True
    try:
        metadata = find_metadata(pretrained_model_name_or_path, options | {"force_download": False})
    except (DeepseekV3Error, OSError, ValueError, TypeError):  # the library reports it
        return False
    return metadata.architecture == ARCHITECTURE or metadata.is_unrecognizable


def checkpoint(model_id: Any = None, *_: Any, **options: Any) -> bool:
    """A folder or a hub repository. Reading its config runs none of its code."""
    try:
        return PreTrainedConfig.get_config_dict(model_id, **hub_arguments(options))[0].get("model_type") in CONFIGS
    except (OSError, ValueError):  # the library reports it
        return False


def job(_: Any, /, *args: Any, **kwargs: Any) -> bool:
    """A trainer of TRL's, which is given a model, or a name and settings that say how to load it."""
    subject = args[0] if args else kwargs.get("model")
    if not isinstance(subject, str):
        return model(subject)
    options = (getattr(argument, "model_init_kwargs", None) for argument in (*args, *kwargs.values()))
    return checkpoint(subject, **next(filter(None, options), {}))


def model_type_in(path: Any) -> Any:
    try:
        return json.loads(Path(path).read_bytes()).get("model_type")
    except (OSError, ValueError, TypeError, AttributeError):
        return None


def _module_among(args: tuple, kwargs: dict[str, Any]) -> nn.Module:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, nn.Module)), nn.Module())
