"""Linear layers, feed-forwards and experts."""

from collections.abc import Iterator, Mapping

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from ..operands import SwiGLU, Weight
from .fp8 import dequantize
from .launch import workspace
from .matrices import Table, tabulate
from .product import Finish, Groups, Rows, interleaved_groups, multiply
from .target import HAS_MATRIX_UNIT

# Tokens go through in batches that keep each intermediate within this many elements.
_BATCH_ELEMENTS = 2**25
_MATRIX_UNIT_TOKENS = 64


def linear(x: Tensor, weight: Weight) -> Tensor:
    table, bias = tabulate((weight,)), weight.bias
    if table is None or not _suits(x, table) or not (bias is None or _is_row(bias, x.dtype, table.layout.rows)):
        return _linear_by_pytorch(x, weight)
    return project(x, table, x.dtype, 0 if bias is None else bias.data_ptr())


def project(x: Tensor, table: Table, dtype: torch.dtype, bias: int = 0) -> Tensor:
    """x Wᵀ, in the dtype of `x` or in FP32."""
    x, width = x.contiguous(), table.layout.rows
    out = x.new_empty((*x.shape[:-1], width), dtype=dtype)
    finish = Finish.STORE if dtype == x.dtype else Finish.STORE_FP32
    for first, rows in _batches(x, table.layout.columns):
        target = out.data_ptr() + first * width * dtype.itemsize
        multiply(rows, table, interleaved_groups(1, rows.count), target, finish, bias)
    return out


def swiglu(x: Tensor, weights: SwiGLU) -> Tensor:
    widen, narrow = tabulate(weights[:2]), tabulate(weights[2:])
    if widen is None or narrow is None or not _suits(x, widen) or not _is_inverse_shape(widen, narrow):
        return reference.swiglu(x, weights, linear)
    x = x.contiguous()
    out = torch.empty_like(x)
    for first, rows in _batches(x, widen.layout.rows):
        groups = interleaved_groups(1, rows.count)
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
        or not (indices.shape == gates.shape and indices.shape[0] == x.shape[0])
    ):
        return reference.experts(x, indices, gates, weights, linear)
    x, (_, top_k) = x.contiguous(), indices.shape
    out = torch.zeros_like(x, dtype=torch.float32)
    present, chosen, factors = np.fromiter(weights, np.int64), indices.numpy(), gates.detach().float().numpy()
    for first, rows in _batches(x, top_k * widen.layout.rows):
        last = first + rows.count
        plan, pairs, bounds, tokens, order, sorted_gates = _sort_by_expert(
            chosen[first:last], factors[first:last], present
        )
        if pairs:
            hidden = _hidden(rows, widen, Groups(len(present), pairs, bounds, tokens, order, 0, plan))
            target = out.data_ptr() + first * narrow.layout.rows * 4
            multiply(
                hidden, narrow, Groups(len(present), pairs, bounds, order, tokens, sorted_gates), target, Finish.ADD
            )
    return out.to(x.dtype)


def _hidden(x: Rows, gate_and_up: Table, groups: Groups) -> Rows:
    stride = gate_and_up.layout.rows * x.dtype.itemsize
    hidden = Rows(workspace.reserve("hidden", groups.pairs * stride), x.dtype, groups.pairs, stride)
    multiply(x, gate_and_up, groups, hidden.address, Finish.SWIGLU)
    return hidden


@numba.njit(cache=True, nogil=True)
def _sort_by_expert(indices: np.ndarray, gates: np.ndarray, present: np.ndarray) -> tuple:
    """Group the (token, expert) pairs in the order of `present`, leaving out other experts.

    Returns the plan's memory, the number of pairs, and the addresses of bounds, tokens, 0, 1, 2 … and gates.
    """
    tokens, top_k = indices.shape
    groups, most = len(present), tokens * top_k
    plan = np.empty(groups + 1 + 3 * most, np.int64)
    sorted_gates = plan[groups + 1 + 2 * most :].view(np.float32)
    pairs = 0
    for group in range(groups):
        plan[group] = pairs
        for token in range(tokens):
            for choice in range(top_k):
                if indices[token, choice] == present[group]:
                    plan[groups + 1 + pairs] = token
                    plan[groups + 1 + most + pairs] = pairs
                    sorted_gates[pairs] = gates[token, choice]
                    pairs += 1
    plan[groups] = pairs
    lists = np.int64(plan.ctypes.data) + 8 * (groups + 1)
    return plan, pairs, plan.ctypes.data, lists, lists + 8 * most, lists + 16 * most


def _batches(x: Tensor, elements_per_token: int) -> Iterator[tuple[int, Rows]]:
    width, dtype = x.shape[-1], x.dtype
    tokens, stride = x.numel() // width, width * dtype.itemsize
    size = max(1, _BATCH_ELEMENTS // max(elements_per_token, width))
    for first in range(0, tokens, size):
        yield first, Rows(x.data_ptr() + first * stride, dtype, min(size, tokens - first), stride)


def _suits(x: Tensor, table: Table, tokens_per_matrix: int | None = None) -> bool:
    if HAS_MATRIX_UNIT and x.dtype == torch.bfloat16:
        tokens = x.numel() // table.layout.columns if tokens_per_matrix is None else tokens_per_matrix
        if tokens >= _MATRIX_UNIT_TOKENS:
            return False
    return x.shape[-1] == table.layout.columns


def _is_inverse_shape(first: Table, second: Table) -> bool:
    return (first.layout.rows, first.layout.columns) == (second.layout.columns, second.layout.rows)


def _is_row(tensor: Tensor, dtype: torch.dtype, length: int) -> bool:
    return tensor.is_cpu and tensor.dtype == dtype and tensor.shape == (length,) and tensor.is_contiguous()


def _linear_by_pytorch(x: Tensor, weight: Weight) -> Tensor:
    """For what the table cannot describe, and for a matrix unit. Holds this one matrix dequantized."""
    if weight.adapters:
        return reference.add_adapters(linear(x, weight._replace(adapters=())), x, weight)
    return F.linear(x, dequantize(weight, x.dtype), None if weight.bias is None else weight.bias.to(x.dtype))
