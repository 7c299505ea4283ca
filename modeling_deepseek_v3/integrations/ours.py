"""Whether a call of a patched function concerns our model. Each test takes the call's arguments, and never raises."""

import json
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from ..configuration import DeepseekV3Config, KimiK2Config
from ..layers.linear import packed_keys
from ..training.routing import find_trunk

CONFIGS = {config.model_type: config for config in (DeepseekV3Config, KimiK2Config)}

HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def model(*args: Any, **kwargs: Any) -> bool:
    return find_trunk(_module_among(args, kwargs)) is not None


def sharded_model(*args: Any, **kwargs: Any) -> bool:
    """peft's models pass attribute look-ups on to ours."""
    return model(*args, **kwargs) and bool(getattr(_module_among(args, kwargs), "_sharding", None))


def distributed_model(*args: Any, **kwargs: Any) -> bool:
    holder = _module_among(args, kwargs)
    return sharded_model(holder) or (model(holder) and bool(getattr(holder, "_pipeline", None)))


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


def checkpoint(model_id: Any = None, *_: Any, **options: Any) -> bool:
    """A folder or a hub repository. Reading its config runs none of its code."""
    hub = {name: options[name] for name in HUB_ARGUMENTS if name in options}
    try:
        return PreTrainedConfig.get_config_dict(model_id, **hub)[0].get("model_type") in CONFIGS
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
