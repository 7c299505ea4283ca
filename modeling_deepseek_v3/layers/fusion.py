"""When a kernel or a replay may stand in for a module: only if that skips nothing that a user did to the module."""

from collections.abc import Callable
from functools import lru_cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers.utils import output_capturing

from .. import ops
from . import rollback
from .linear import Linear

# The classes whose `operand()` gives what `forward` computes, or None. peft's integration adds its LoRA layer.
FUSIBLE: set[type[nn.Module]] = {Linear}
ORDINARY_TENSORS = (nn.Parameter, Tensor)
# Where the decorators come from that our own `forward` methods wear.
_DECORATORS = ("transformers.", rollback.__name__)

torch.compiler.allow_in_graph(ops.derivatives.first_order_only)


def is_untouched(module: nn.Module, but_for_recorders: bool = False) -> bool:
    """Whether calling the module runs the `forward` that its class was written with, and nothing else.

    Recorders are the hooks that Transformers leaves on a model once it has been asked for hidden states.
    """
    hooks: Any = module._forward_hooks
    if but_for_recorders:
        hooks = [hook for hook in hooks.values() if home_of(hook) != output_capturing.__name__]
    return has_original_code(type(module)) and not (
        hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or module._compiled_call_impl
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def has_original_code(cls: type[nn.Module]) -> bool:
    """Judged by where the code was written, so that a patch from before our import shows too."""
    return _are_original(cls, cls.forward, cls.__call__, cls._call_impl)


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


def weight_of(module: nn.Module) -> ops.Weight | None:
    """What the module computes, as it is at this moment, or None if only calling it can tell."""
    if type(module) in FUSIBLE:
        if (weight := module.operand()) is None:  # type: ignore[operator]
            return None
    elif type(module) is nn.Linear:
        weight = ops.Weight(module.weight, bias=module.bias)
    else:
        return None
    return weight if type(weight.data) in ORDINARY_TENSORS and is_untouched(module) else None


def project(module: nn.Module, x: Tensor) -> Tensor:
    weight = weight_of(module)
    return module(x) if weight is None else ops.linear(x, weight)
