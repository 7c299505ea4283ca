"""Fast forms know one backward pass. Every other derivative comes from the plain definition."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..errors import UnsupportedError


def is_transformed() -> bool:
    """Whether forward-mode AD or `torch.func` is at work, and tensors may carry more than a kernel sees in memory."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def with_all_derivatives(fast: Callable[..., Tensor], definition: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`fast(*inputs)`. It costs no memory if `fast` saves its inputs anyway."""
    if is_transformed():
        return definition(*inputs)
    output = fast(*inputs)
    if not output.requires_grad or torch.compiler.is_compiling():
        return guarded(output)
    return _Switch.apply(output, definition, *inputs)


def guarded(output: Tensor) -> Tensor:
    """The output of one of our autograd functions. Compiled, those lose their second derivative without an error."""
    return first_order_only(output) if output.requires_grad and torch.compiler.is_compiling() else output


def refuse_second_derivatives(feature: str) -> None:
    """For a backward pass that cannot itself be differentiated."""
    if torch.is_grad_enabled():
        raise UnsupportedError(f"{feature} gives no second derivatives: leave out create_graph=True")


def first_order_only(x: Tensor) -> Tensor:
    """`layers` tells the compiler not to look inside. Doing so here would import it, and slow the command."""
    return _FirstOrderOnly.apply(x)


class _FirstOrderOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        refuse_second_derivatives("torch.compile")
        return gradient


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
