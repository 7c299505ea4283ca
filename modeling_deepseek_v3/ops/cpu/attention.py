"""The two forms of latent attention."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import reference
from ..derivatives import with_all_derivatives
from ..operands import KeyMask, Weight
from .flash import Shape, attend
from .flash_gradient import gradients
from .groups import interleaved_groups
from .language import F32, Integer, Value, loop, minimum, read, round_up, write
from .launch import Kernel, address_of, reserve
from .matrices import Entry, is_plain, tabulate, windows
from .product import Rows, multiply
from .target import CACHE_LINE, LANES
from .tiles import SPAN
from .vectors import FP8, FP8_GAIN, VECTOR, clear, copy, fma, load, load_scalar, prefetch, spread, strips

_ROWS_AT_ONCE = 4
_value_windows = lru_cache(maxsize=256)(windows)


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
    table, dtype, plain = tabulate((up,)), query.dtype, width - rotary
    if table is None or table.layout.columns != rank or not _fits(query, latents, rope_keys, mask):
        return reference.absorbed_attention(query, latents, rope_keys, up, mask, scale)
    layout, tokens, query = table.layout, batch * queries, query.contiguous()
    per_head, size = layout.rows // heads, dtype.itemsize

    absorbed = reserve("absorbed", tokens * heads * (rank + rotary) * size)
    _absorb(
        heads, round_up((rank + table.rank + 2 * LANES) * 4, CACHE_LINE), address_of(table.entries), layout.block[0],
        per_head, query.data_ptr(), absorbed, tokens, heads, rank,
        dtype=dtype, weight=layout.dtype, adapter=table.adapter_dtype, plain=plain, rotary=rotary,
    )  # fmt: skip
    mixed = Rows(reserve("mixed", tokens * heads * rank * size), dtype, tokens * heads, rank * size)
    shape = Shape(dtype, rank, rotary, value=rank, value_offset=0)
    attend(absorbed, mixed.address, (batch, queries, heads), latents, rope_keys, shape, mask, scale)

    out = query.new_empty(batch, queries, heads, per_head - plain)
    to_value = _value_windows(table, range(plain, layout.rows, per_head), per_head - plain)
    multiply(mixed, to_value, interleaved_groups(heads, tokens), out.data_ptr())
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
def _absorb(
    head: Value, scratch: Value, table: Value, block_height: Value, per_head: Value, query: Value, absorbed: Value,
    tokens: Value, heads: Value, rank: Value,
    *, dtype: torch.dtype, weight: torch.dtype, adapter: torch.dtype | None, plain: int, rotary: int,
) -> None:  # fmt: skip
    """Carry one head of each query into the latent's space, through the rows of the matrix that make its keys."""
    entry, size, top = Entry(table, 0, weight, rank, block_height), dtype.itemsize, head * per_head
    sums, shrunk = scratch, scratch + round_up(rank, LANES) * 4
    for token in loop(0, tokens):
        source = query + (token * heads + head) * ((plain + rotary) * size)
        target = absorbed + (token * heads + head) * (rank + rotary) * size

        def factor(row: Value, source: Value = source) -> Value:
            return load_scalar(dtype, source + row * size)

        clear(sums, round_up(rank, LANES))
        _add_rows(weight, lambda row: entry.matrix.row(top + row), factor, plain, rank, sums)
        if adapter is not None:
            clear(shrunk, round_up(entry.rank, LANES))
            b_rows = _rows_at(entry.b + top * entry.rank * adapter.itemsize, entry.rank * adapter.itemsize)
            _add_rows(adapter, b_rows, factor, plain, entry.rank, shrunk)
            a_rows = _rows_at(entry.a, rank * adapter.itemsize)
            _add_rows(adapter, a_rows, lambda row: read(shrunk + row * 4, F32) * entry.scaling, entry.rank, rank, sums)
        copy(torch.float32, sums, dtype, target, rank)
        copy(dtype, source + plain * size, dtype, target + rank * size, rotary)


_Locate = Callable[[Value], tuple[Value, Value]]


def _rows_at(address: Value, stride: Value) -> _Locate:
    return lambda row: (address + row * stride, address)


def _add_rows(
    dtype: torch.dtype, locate: _Locate, factor: Callable[[Value], Value], rows: Integer, width: Value, sums: Value
) -> None:
    """sums += Σ factor(row) × the row that `locate` finds"""
    whole = rows // _ROWS_AT_ONCE * _ROWS_AT_ONCE
    for first, last, height in ((0, whole, _ROWS_AT_ONCE), (whole, rows, 1)):
        for top in loop(first, last, height):
            lines = [(*locate(top + row), factor(top + row)) for row in range(height)]
            for left in loop(0, width, SPAN):
                gains = [
                    spread(gain * read(scales + left // SPAN * 4, F32) * FP8_GAIN if dtype == FP8 else gain)
                    for _, scales, gain in lines
                ]
                for line in range(0, height * SPAN * dtype.itemsize, CACHE_LINE):
                    prefetch(lines[0][0] + left * (height * dtype.itemsize) + line + 4096, keep=False)
                for offset, count in strips(minimum(width - left, SPAN)):
                    running = read(sums + (left + offset) * 4, VECTOR)
                    for (data, _, _), gain in zip(lines, gains, strict=True):
                        running = fma(load(dtype, data + (left + offset) * dtype.itemsize, count), gain, running)
                    write(sums + (left + offset) * 4, running)
