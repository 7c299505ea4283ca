"""Whether a class still has the code that it was written with."""

from collections.abc import Callable
from functools import lru_cache
from types import FunctionType
from typing import Any

import torch
from torch import nn

from . import rollback

# Where the decorators come from that our own `forward` methods wear.
_DECORATORS = ("transformers.", rollback.__name__)


def has_original_code(cls: type[nn.Module]) -> bool:
    """Judged by where the code was written, so that a patch from before our import shows too."""
    base = nn.Linear if issubclass(cls, nn.Linear) else nn.Embedding if issubclass(cls, nn.Embedding) else cls
    inherited = base.forward  # which ours only stands in for
    return _are_original(cls, cls.forward, inherited, cls.__call__, cls._call_impl)


@torch.compiler.assume_constant_result
def _are_original(cls: type, *methods: Callable[..., Any]) -> bool:
    return _were_written_for(cls, methods)


@lru_cache(256)
def _were_written_for(cls: type, methods: tuple[Any, ...]) -> bool:
    homes = {base.__module__ for base in cls.__mro__}
    for method in methods:
        while home_of(method).startswith(_DECORATORS) and hasattr(method, "__wrapped__"):
            method = method.__wrapped__
        if home_of(method) not in homes:
            return False
    return True


@torch.compiler.assume_constant_result
def home_of(function: object) -> str:
    """The Python module in which a function was written. Its `__module__` may be that of a function it wraps."""
    return function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else ""
