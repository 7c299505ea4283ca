"""A call that fails leaves its cache as it found it."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from transformers.cache_utils import Cache

P = ParamSpec("P")
T = TypeVar("T")


def restores_cache_on_error(forward: Callable[P, T]) -> Callable[P, T]:
    """Without this, the layers that ran would keep the new tokens, and a second try would see them twice."""
    position = list(inspect.signature(forward).parameters).index("cache")

    @wraps(forward)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        given = (*args[position : position + 1], kwargs.get("cache"), kwargs.get("past_key_values"))
        caches = [each for each in given if isinstance(each, Cache)]
        if not caches or torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        restore = _restorer(caches[0])
        try:
            return forward(*args, **kwargs)
        except BaseException:
            restore()
            raise

    return guarded


def _restorer(cache: Any) -> Callable[[], None]:
    length = cache.get_seq_length() + 0  # a static cache counts in place
    # A quantized layer cannot be cropped, but it replaces its tensors and never writes into them.
    states = {index: vars(layer).copy() for index, layer in enumerate(cache.layers) if not layer.is_croppable}

    def restore() -> None:
        for index, layer in enumerate(cache.layers):
            if length == 0:
                layer.reset()
            elif index in states:
                vars(layer).update(states[index])
            elif (added := int(layer.get_seq_length()) - int(length)) > 0:
                layer.crop(-added)

    return restore
