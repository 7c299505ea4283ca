"""The two forms of latent attention."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import reference
from ..derivatives import with_all_derivatives
from ..operands import KeyMask, Weight
from . import flash_decoding
from .flash import Shape, attend
from .flash_gradient import gradients
from .groups import interleaved_groups
from .language import Integer, Real, Value, Variable, ceil_div, loop, minimum, round_up
from .launch import Kernel, reserve
from .matrices import NO_ADAPTER, adapter_words, is_plain
from .packing import Rows
from .product import Finish, multiply
from .target import CACHE_LINE
from .up_projection import by_head
from .vectors import clear, copy, fma, load, load_scalar, spread, store, strips

_QUERIES_PER_TASK = 32


def expanded_attention(query: Tensor, expanded: Tensor, rope_keys: Tensor, mask: KeyMask, scale: float) -> Tensor:
    """Alone among the kernels, it is differentiable."""
    if not _fits(query, expanded, rope_keys, mask) or expanded.shape[2] != query.shape[2]:
        return reference.expanded_attention(query, expanded, rope_keys, mask, scale)
    return with_all_derivatives(
        lambda *inputs: _ExpandedAttention.apply(*inputs, mask, scale),
        lambda query, keys, rope_keys: reference.attention_with_weights(query, keys, rope_keys, mask, scale)[0],
        *(query.contiguous(), expanded, rope_keys),
    )


class _ExpandedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, expanded: Tensor, rope_keys: Tensor, mask: KeyMask, scale: float) -> Tensor:
        (batch, queries, heads, width), rotary = query.shape, rope_keys.shape[-1]
        sizes, plain = (batch, queries, heads), width - rotary
        shape = Shape(query.dtype, plain, rotary, expanded.shape[-1] - plain, value_offset=plain)
        out, statistics = query.new_empty(*sizes, shape.value), query.new_empty(*sizes, 2, dtype=torch.float32)
        attend(query.data_ptr(), out.data_ptr(), sizes, expanded, rope_keys, shape, mask, scale, statistics.data_ptr())
        ctx.save_for_backward(query, expanded, rope_keys, out, statistics)
        ctx.settings = shape, mask, scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_out: Tensor) -> tuple[Tensor | None, ...]:
        return *gradients((*ctx.saved_tensors, of_out), *ctx.settings), None, None


def absorbed_attention(
    query: Tensor, latents: Tensor, rope_keys: Tensor, up: Weight, mask: KeyMask, scale: float
) -> Tensor:
    (batch, queries, heads, width), rank, rotary = query.shape, latents.shape[-1], rope_keys.shape[-1]
    dtype, plain = query.dtype, width - rotary
    to_latent, to_value = by_head(up, heads, plain) if up.shape[1] == rank else (None, None)
    if to_latent is None or to_value is None or not _fits(query, latents, rope_keys, mask):
        return reference.absorbed_attention(query, latents, rope_keys, up, mask, scale)
    query, size, count = query.contiguous(), dtype.itemsize, batch * queries * heads
    groups = interleaved_groups(heads, batch * queries)

    carried, absorbed = reserve("carried", count * rank * 4), reserve("absorbed", count * (rank + rotary) * size)
    multiply(Rows(query.data_ptr(), dtype, count, width * size), to_latent, groups, carried, Finish.STORE_FP32)
    adapter = adapter_words(up.adapters[0]) if up.adapters else NO_ADAPTER
    _complete(
        ceil_div(count, _QUERIES_PER_TASK), round_up(adapter[2] * 4, CACHE_LINE), query.data_ptr(), carried, absorbed,
        count, heads, plain + to_value.outputs, rank, *adapter,
        dtype=dtype, adapter=to_value.adapter_dtype, plain=plain, rotary=rotary,
    )  # fmt: skip
    mixed = Rows(reserve("mixed", count * rank * size), dtype, count, rank * size)
    shape = Shape(dtype, rank, rotary, value=rank, value_offset=0)
    kernel = flash_decoding.attend if count <= flash_decoding.MOST_ROWS else attend
    kernel(absorbed, mixed.address, (batch, queries, heads), latents, rope_keys, shape, mask, scale)

    out = query.new_empty(batch, queries, heads, to_value.outputs)
    multiply(mixed, to_value, groups, out.data_ptr())
    return out


def _fits(query: Tensor, keys: Tensor, rope_keys: Tensor, mask: KeyMask) -> bool:
    batch, start, end, valid = query.shape[0], mask.start, mask.end, mask.valid
    return (
        query.dtype == keys.dtype == rope_keys.dtype
        and query.numel() > 0
        and keys.is_cpu
        and keys.shape[:2] == rope_keys.shape[:2]
        and keys.shape[0] == batch
        and keys.stride(-1) == rope_keys.stride(-1) == 1
        and is_plain(end, torch.int64, query.shape[:2])
        and (start is None or is_plain(start, torch.int64, end.shape))
        and (valid is None or is_plain(valid, torch.bool, (batch, valid.shape[-1])))
    )


@Kernel
def _complete(
    task: Value, shrunk: Value, query: Value, carried: Value, absorbed: Value, count: Value, heads: Value,
    per_head: Value, rank: Value, a: Value, b: Value, low_rank: Value, scaling: Real,
    *, dtype: torch.dtype, adapter: torch.dtype | None, plain: int, rotary: int,
) -> None:  # fmt: skip
    """Add the adapter's share to each query that was carried into the latent's space, and append its rotary part."""
    size = dtype.itemsize
    for index in loop(task * _QUERIES_PER_TASK, minimum((task + 1) * _QUERIES_PER_TASK, count)):
        source, target = query + index * ((plain + rotary) * size), absorbed + index * (rank + rotary) * size
        sums = carried + index * rank * 4
        if adapter is not None:
            key_rows = b + index % heads * per_head * low_rank * adapter.itemsize
            clear(shrunk, low_rank)
            _add_rows(adapter, key_rows, plain, low_rank, dtype, source, scaling, shrunk)
            _add_rows(adapter, a, low_rank, rank, torch.float32, shrunk, 1.0, sums)
        copy(torch.float32, sums, dtype, target, rank)
        copy(dtype, source + plain * size, dtype, target + rank * size, rotary)


def _add_rows(
    dtype: torch.dtype, matrix: Value, rows: Integer, width: Value, factor_dtype: torch.dtype, factors: Value,
    gain: Value | float, sums: Value,
) -> None:  # fmt: skip
    """sums += gain × Σ factors[row] × matrix[row], for an adapter's small matrices"""
    for offset, count in strips(width):
        running = Variable(load(torch.float32, sums + offset * 4, count))
        for row in loop(0, rows):
            factor = spread(load_scalar(factor_dtype, factors + row * factor_dtype.itemsize) * gain)
            running.set(fma(load(dtype, matrix + (row * width + offset) * dtype.itemsize, count), factor, running))
        store(torch.float32, sums + offset * 4, running, count)
