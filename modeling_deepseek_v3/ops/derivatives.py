"""Fast forms know one backward pass. Every other derivative comes from the plain definition."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_transformed() -> bool:
    """Whether forward-mode AD or `torch.func` is at work, and tensors may carry more than a kernel sees in memory."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def with_all_derivatives(fast: Callable[..., Tensor], definition: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`fast(*inputs)`. It costs no memory if `fast` saves its inputs anyway."""
    if is_transformed():
        return definition(*inputs)
    output = fast(*inputs)
    if not output.requires_grad or torch.compiler.is_compiling():  # compiled code has only one backward pass
        return output
    return _Switch.apply(output, definition, *inputs)


class _Switch(torch.autograd.Function):
    """Sends a gradient on to the fast form, or through the definition if it is to be differentiated itself."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, definition: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.definition = definition
        ctx.save_for_backward(*inputs)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not (torch.is_grad_enabled() or is_transformed()):
            return gradient, *(None for _ in ctx.needs_input_grad[1:])
        with torch.enable_grad():
            inputs = [x.view_as(x) for x in ctx.saved_tensors]  # or one that stems from another would count twice
            output = ctx.definition(*inputs)
        wanted = [x for x in inputs if x.requires_grad]
        found = iter(torch.autograd.grad(output, wanted, gradient, create_graph=torch.is_grad_enabled()))
        return None, None, *(next(found) if x.requires_grad else None for x in inputs)
