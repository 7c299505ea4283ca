"""TRL loads a model that is given by name with the class in `transformers`, which is stock's, and dequantizes it."""

import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM

from ..configuration import DeepseekV3Config
from .patching import after_import, wrap

_TRAINERS = ("SFT", "DPO", "GRPO", "RLOO", "KTO", "Reward", "Distillation")
# A trainer does not tell its loader whether the weights will be trained.
_is_for_adapter: ContextVar[bool] = ContextVar("is_for_adapter", default=False)


def install() -> None:
    after_import("trl.trainer.utils", _patch_loader)
    for kind in _TRAINERS:
        module = f"trl.trainer.{kind.lower()}_trainer"
        after_import(module, partial(_patch_trainer, module, f"{kind}Trainer"))


def _patch_loader() -> None:
    """In the module that defines the loader, and in each trainer's that has imported it already."""
    for name, module in list(sys.modules.items()):
        if name.startswith("trl.") and "create_model_from_path" in vars(module):
            wrap(module, "create_model_from_path", _load_as_ours)


def _patch_trainer(module: str, name: str) -> None:
    wrap(getattr(sys.modules[module], name), "__init__", _note_adapter)


def _note_adapter(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    token = _is_for_adapter.set(given.get("peft_config") is not None)
    try:
        original(*args, **kwargs)
    finally:
        _is_for_adapter.reset(token)


def _load_as_ours(original: Callable[..., Any], model_id: str, architecture: Any = None, **kwargs: Any) -> Any:
    hub = {"revision": kwargs.get("revision"), "trust_remote_code": kwargs.get("trust_remote_code", False)}
    if isinstance(AutoConfig.from_pretrained(model_id, **hub), DeepseekV3Config):
        architecture = architecture or AutoModelForCausalLM
        if _is_for_adapter.get():
            kwargs.setdefault("quantization_config", None)  # TRL dequantizes only if this is left out
    return original(model_id, architecture, **kwargs)
