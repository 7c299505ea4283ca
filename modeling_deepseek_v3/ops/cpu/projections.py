"""Linear layers, feed-forwards and experts."""

from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from ..operands import SwiGLU, Weight
from .groups import Groups, by_expert, interleaved_groups
from .launch import reserve
from .matrices import Table, is_plain, tabulate
from .packing import Rows
from .product import Finish, multiply
from .target import prefers_matrix_unit
from .up_projection import expand_by_halves
from .values import dequantize

# Tokens go through in batches that keep each intermediate within this many elements.
_BATCH_ELEMENTS = 2**25


def input_gradient(gradient: Tensor, weight: Weight) -> Tensor:
    table = tabulate((weight,))
    if table is None or not _suits(gradient, table.turned()):
        return reference.input_gradient(gradient, weight, dequantize)
    return project(gradient, table.turned(), gradient.dtype)


def linear(x: Tensor, weight: Weight) -> Tensor:
    if (out := expand_by_halves(x, weight)) is not None:
        return out
    table, bias = tabulate((weight,)), weight.bias
    if table is None or not _suits(x, table) or not (bias is None or is_plain(bias, x.dtype, (table.outputs,))):
        return _linear_by_pytorch(x, weight)
    return project(x, table, x.dtype, 0 if bias is None else bias.data_ptr())


def project(x: Tensor, table: Table, dtype: torch.dtype, bias: int = 0) -> Tensor:
    """x Wᵀ, in the dtype of `x` or in FP32."""
    x, width = x.contiguous(), table.outputs
    out = x.new_empty((*x.shape[:-1], width), dtype=dtype)
    finish = Finish.STORE if dtype == x.dtype else Finish.STORE_FP32
    for first, rows in _batches(x, table.inputs):
        target = out.data_ptr() + first * width * dtype.itemsize
        multiply(rows, table, interleaved_groups(1, rows.length), target, finish, bias)
    return out


def swiglu(x: Tensor, weights: SwiGLU) -> Tensor:
    widen, narrow = tabulate(weights[:2]), tabulate(weights[2:])
    if widen is None or narrow is None or not _suits(x, widen) or not _is_inverse_shape(widen, narrow):
        return reference.swiglu(x, weights, linear)
    x = x.contiguous()
    out = torch.empty_like(x)
    for first, rows in _batches(x, widen.outputs):
        groups = interleaved_groups(1, rows.length)
        multiply(_hidden(rows, widen, groups), narrow, groups, out.data_ptr() + first * rows.stride)
    return out


def experts(x: Tensor, indices: Tensor, gates: Tensor, weights: Mapping[int, SwiGLU]) -> Tensor:
    widen = tabulate([weight for expert in weights.values() for weight in expert[:2]])
    narrow = tabulate([expert.down for expert in weights.values()])
    if (
        widen is None
        or narrow is None
        or not _suits(x, widen, indices.numel() // len(weights))
        or not _is_inverse_shape(widen, narrow)
        or not (indices.shape == gates.shape and indices.shape[0] == x.shape[0] and indices.is_cpu and gates.is_cpu)
    ):
        return reference.experts(x, indices, gates, weights, linear)
    x, indices, gates = x.contiguous(), indices.long().contiguous(), gates.float().contiguous()
    out, top_k = torch.empty_like(x), indices.shape[1]
    for first, rows in _batches(x, top_k * widen.outputs):
        chosen = indices.data_ptr() + first * top_k * 8, gates.data_ptr() + first * top_k * 4
        outward, back = by_expert(*chosen, rows.length, top_k, tuple(weights))
        multiply(_hidden(rows, widen, outward), narrow, back, out.data_ptr() + first * rows.stride, Finish.MIX)
    return out


def _hidden(x: Rows, gate_and_up: Table, groups: Groups) -> Rows:
    stride = gate_and_up.outputs * x.dtype.itemsize
    hidden = Rows(reserve("hidden", groups.pairs * stride), x.dtype, groups.pairs, stride)
    multiply(x, gate_and_up, groups, hidden.address, Finish.SWIGLU)
    return hidden


def _batches(x: Tensor, elements_per_token: int) -> Iterator[tuple[int, Rows]]:
    width, dtype = x.shape[-1], x.dtype
    tokens, stride = x.numel() // width, width * dtype.itemsize
    size = max(1, _BATCH_ELEMENTS // max(elements_per_token, width))
    for first in range(0, tokens, size):
        yield first, Rows(x.data_ptr() + first * stride, dtype, min(size, tokens - first), stride)


def _suits(x: Tensor, table: Table, tokens_per_matrix: int | None = None) -> bool:
    tokens = x.numel() // table.inputs if tokens_per_matrix is None else tokens_per_matrix
    return x.shape[-1] == table.inputs and not prefers_matrix_unit(x.dtype, tokens)


def _is_inverse_shape(first: Table, second: Table) -> bool:
    return (first.outputs, first.inputs) == (second.inputs, second.outputs)


def _linear_by_pytorch(x: Tensor, weight: Weight) -> Tensor:
    """For what the table cannot describe, and for a matrix unit. Holds this one matrix dequantized."""
    if weight.adapters:
        return reference.add_adapters(linear(x, weight._replace(adapters=())), x, weight)
    return F.linear(x, dequantize(weight, x.dtype), None if weight.bias is None else weight.bias.to(x.dtype))
