"""The operations when a gradient is needed, or dropout. No dequantized weight is kept for backward.

M is the number of (token, expert) pairs: T × K. Sorted by expert, expert g's are rows bounds[g]:bounds[g + 1].
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..errors import UnsupportedError
from . import reference
from .backends import backend
from .derivatives import guarded, with_all_derivatives
from .operands import LowRank, SwiGLU, Weight


def linear(x: Tensor, weight: Weight) -> Tensor:
    """Adapters compute in the dtype of `x`, as under autocast: widening `x` would cost more than their products."""
    x, base = _autocast(x), _base_of(weight)
    # Frozen plain weights take the CPU kernels too: PyTorch's 16-bit products crawl without instructions for them.
    if not base.format.is_packed and (base.data.requires_grad or not x.is_cpu or torch.compiler.is_compiling()):
        output = reference.linear(x, base)
    else:
        output = guarded(_FrozenLinear.apply(x, base._replace(bias=None), False))
        output = output if base.bias is None else output + base.bias.to(x.dtype)
    for a, b, scaling, dropout in weight.adapters:
        low = F.linear(F.dropout(x, dropout) if dropout else x, a.to(x.dtype)).reshape(-1, len(a))
        output = torch.addmm(output.reshape(-1, len(b)), low, b.to(x.dtype).T, alpha=scaling).view_as(output)
    return output


def swiglu(x: Tensor, weights: SwiGLU) -> Tensor:
    return reference.swiglu(x, weights, linear)


def experts(x: Tensor, indices: Tensor, gates: Tensor, weights: Mapping[int, SwiGLU]) -> Tensor:
    """A few grouped products for all the experts. One that gets no token gets gradients of zero."""
    x = _autocast(x)
    chosen, pairs = indices.flatten().sort(stable=True)
    bounds = torch.searchsorted(chosen, torch.arange(max(weights) + 2, device=x.device))
    tokens, places = pairs // indices.shape[1], pairs.argsort().view_as(indices)

    def project(rows: Tensor, name: str) -> Tensor:
        return _grouped_linear(rows, {index: getattr(expert, name) for index, expert in weights.items()}, bounds)

    rows = _Dispatch.apply(x, tokens, places)
    # `down` is linear, so the routing gates may come before it, where rows are narrower.
    factors = gates.flatten()[pairs, None].to(x.dtype)
    hidden = with_all_derivatives(_Activation.apply, _activation, project(rows, "gate"), project(rows, "up"), factors)
    return _Combine.apply(project(hidden, "down"), tokens, places)


def _grouped_linear(x: Tensor, weights: Mapping[int, Weight], bounds: Tensor) -> Tensor:
    """Each group's rows through its weight and adapters: one call for all those that are alike."""
    bases: dict[tuple, dict[int, Weight]] = defaultdict(dict)
    adapters: dict[tuple, dict[int, LowRank]] = defaultdict(dict)
    for group, weight in weights.items():
        bases[weight.data.dtype, weight.format][group] = _base_of(weight)
        for slot, adapter in enumerate(weight.adapters):
            adapters[adapter.scaling, adapter.dropout, slot, len(adapter.a), adapter.a.dtype][group] = adapter

    product = partial(_grouped_product, bounds=bounds)
    output, *others = (product(x, alike) for alike in bases.values())
    for (scaling, dropout, *_), alike in adapters.items():
        low = product(F.dropout(x, dropout) if dropout else x, {group: Weight(one.a) for group, one in alike.items()})
        others.append(product(low * scaling, {group: Weight(one.b) for group, one in alike.items()}))
    for other in others:
        output += other
    return output


def _grouped_product(x: Tensor, weights: Mapping[int, Weight], bounds: Tensor, transposed: bool = False) -> Tensor:
    return _GroupedProduct.apply(x, bounds, weights, transposed, *(weight.data for weight in weights.values()))


class _FrozenLinear(torch.autograd.Function):
    """x Wᵀ, or x W if `transposed`. Each is the other's gradient, so that derivatives of any order follow."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, transposed: bool) -> Tensor:
        ctx.weight, ctx.transposed = weight, transposed
        with torch.autocast(x.device.type, enabled=False):
            return backend(x).input_gradient(x, weight) if transposed else backend(x).linear(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _FrozenLinear.apply(gradient, ctx.weight, not ctx.transposed), None, None


class _GroupedProduct(torch.autograd.Function):
    """`grouped_linear`. The weights' matrices come again as arguments, which is where autograd looks."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bounds: Tensor, weights: Mapping[int, Weight], transposed: bool, *_: Tensor
    ) -> Tensor:
        ctx.weights, ctx.transposed = weights, transposed
        ctx.save_for_backward(x if any(ctx.needs_input_grad[4:]) else None, bounds)
        with torch.autocast(x.device.type, enabled=False):
            return backend(x).grouped_linear(x, weights, bounds, transposed)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, bounds), weights, gradient = ctx.saved_tensors, ctx.weights, gradient.contiguous()
        of_x = _grouped_product(gradient, weights, bounds, not ctx.transposed) if ctx.needs_input_grad[0] else None
        if x is None:
            return of_x, None, None, None, *(None for _ in weights)
        sides = (x, gradient) if ctx.transposed else (gradient, x)
        kernels = reference if torch.is_grad_enabled() else backend(gradient)
        of_matrices = kernels.grouped_outer(*sides, bounds, next(iter(weights.values())).data.dtype)
        return of_x, None, None, None, *(of_matrices[group] for group in weights)


def _activation(gate: Tensor, up: Tensor, factors: Tensor) -> Tensor:
    return F.silu(gate) * up * factors


class _Activation(torch.autograd.Function):
    """`_activation`, with one factor a row, keeping none of the products on the way."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, factors: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, factors)
        return F.silu(gate).mul_(up).mul_(factors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gate, up, factors = ctx.saved_tensors
        through_silu = F.silu(gate).mul_(gradient)
        scratch = through_silu * up
        of_factors = scratch.sum(1, keepdim=True)
        of_gate = torch.ops.aten.silu_backward(torch.mul(gradient, up, out=scratch).mul_(factors), gate)
        return of_gate, through_silu.mul_(factors), of_factors


class _Dispatch(torch.autograd.Function):
    """(T, D) to (M, D). It and `_Combine` are each other's gradient, so that neither needs an atomic sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, places)
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Combine.apply(gradient, *ctx.saved_tensors), None, None


class _Combine(torch.autograd.Function):
    """(M, D) to (T, D): the sum of each token's rows, which are at `places` (T, K)."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, places)
        return F.embedding_bag(places, rows, mode="sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Dispatch.apply(gradient, *ctx.saved_tensors), None, None


def _autocast(x: Tensor) -> Tensor:
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def _base_of(weight: Weight) -> Weight:
    if weight.format.is_packed and weight.data.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(
            f"A weight stored as {weight.format} has requires_grad=True, but cannot be trained: add a LoRA adapter, or "
            "load the model with quantization_config=FineGrainedFP8Config(dequantize=True)"
        )
    return weight._replace(adapters=())
