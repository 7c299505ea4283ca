"""When a kernel or a replay may stand in for a module: only if that skips nothing that a user did to the module."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers.utils import output_capturing

from .. import ops
from .linear import Linear
from .origin import has_original_code, home_of

# The classes whose `operand()` gives what `forward` computes, or None. peft's integration adds its LoRA layer.
FUSIBLE: set[type[nn.Module]] = {Linear}
ORDINARY_TENSORS = (nn.Parameter, Tensor)
_PACKAGE = __name__.partition(".")[0]
_OWN_CODE = (f"{_PACKAGE}.layers.", f"{_PACKAGE}.modeling")

torch.compiler.allow_in_graph(ops.derivatives.first_order_only)


def is_own(module: nn.Module) -> bool:
    """Whether it is of a class that the model is built from."""
    return type(module) in (nn.Embedding, nn.ModuleList) or type(module).__module__.startswith(_OWN_CODE)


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
