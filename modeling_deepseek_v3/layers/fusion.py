"""When a kernel may stand in for a module: only if that skips nothing that a user did to the module."""

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from .. import ops
from .linear import Linear

# The classes whose `operand()` gives what `forward` computes, or None. peft's integration adds its LoRA layer.
FUSIBLE: set[type[nn.Module]] = {Linear}


def is_untouched(module: nn.Module) -> bool:
    """Whether calling the module runs its class's `forward` and nothing else."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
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
    is_ordinary_tensor = type(weight.data) in (nn.Parameter, torch.Tensor)
    return weight if is_ordinary_tensor and is_untouched(module) else None


def project(module: nn.Module, x: Tensor) -> Tensor:
    weight = weight_of(module)
    return module(x) if weight is None else ops.linear(x, weight)
