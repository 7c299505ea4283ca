"""The operations on frozen weights when a gradient is needed. No dequantized weight is kept for backward."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from . import reference
from .backends import backend
from .operands import SwiGLU, Weight


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight) -> Tensor:
        ctx.weight = weight
        return backend(x).linear(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ backend(gradient).dequantize(ctx.weight, gradient.dtype), None


def linear(x: Tensor, weight: Weight) -> Tensor:
    if weight.scale is None:
        return reference.linear(x, weight)
    output = _FrozenLinear.apply(x, weight._replace(bias=None, adapters=()))
    return reference.add_adapters(output if weight.bias is None else output + weight.bias, x, weight)


def swiglu(x: Tensor, weights: SwiGLU) -> Tensor:
    return reference.swiglu(x, weights, linear)


def experts(x: Tensor, indices: Tensor, gates: Tensor, weights: Mapping[int, SwiGLU]) -> Tensor:
    return reference.experts(x, indices, gates, weights, linear)
