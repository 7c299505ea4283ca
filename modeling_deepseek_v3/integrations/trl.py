"""Replacements for functions of TRL, which loads a model given by name with stock's class, and dequantizes it."""

import inspect
from contextvars import ContextVar
from typing import Any

from transformers import AutoModelForCausalLM

from ..layers.linear import packed_keys
from . import require
from .patching import Original

# A trainer does not tell its loader whether the weights will be trained.
_is_for_adapter: ContextVar[bool] = ContextVar("is_for_adapter", default=False)


def start(original: Original, *args: Any, **kwargs: Any) -> None:
    require("TRL")
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    token = _is_for_adapter.set(given.get("peft_config") is not None)
    try:
        original(*args, **kwargs)
    finally:
        _is_for_adapter.reset(token)


def expand_head(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    """TRL's losses multiply by the head's `weight` themselves."""
    if packed_keys(head := model.get_output_embeddings()):
        head.expand(head.compute_dtype)
    original(model, *args, **kwargs)


def load(original: Original, model_id: str, architecture: Any = None, **kwargs: Any) -> Any:
    if _is_for_adapter.get():
        kwargs.setdefault("quantization_config", None)  # TRL dequantizes only if this is left out
    return original(model_id, architecture or AutoModelForCausalLM, **kwargs)
