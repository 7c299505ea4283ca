"""TRL loads a model that is given by name with the class in `transformers`, which is stock's."""

import sys
from collections.abc import Callable
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM

from ..configuration import DeepseekV3Config
from .patching import wrap


def patch() -> None:
    """In the module that defines the loader, and in each trainer's that has imported it already."""
    for name, module in list(sys.modules.items()):
        if name.startswith("trl.") and "create_model_from_path" in vars(module):
            wrap(module, "create_model_from_path", _load_with_auto_class)


def _load_with_auto_class(original: Callable[..., Any], model_id: str, architecture: Any = None, **kwargs: Any) -> Any:
    if architecture is None:
        hub = {"revision": kwargs.get("revision"), "trust_remote_code": kwargs.get("trust_remote_code", False)}
        if isinstance(AutoConfig.from_pretrained(model_id, **hub), DeepseekV3Config):
            architecture = AutoModelForCausalLM
    return original(model_id, architecture, **kwargs)
