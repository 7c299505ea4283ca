"""The grouped products of training. Gradients sum over a matrix's rows, so here lanes run along its outer axis."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from .. import reference
from ..operands import FLOATS, Weight
from .fp8 import dequantize
from .groups import consecutive_groups
from .language import F32, Value, ceil_div, item, loop, minimum, read, round_up, write
from .launch import Kernel, address_of
from .matrices import Table, addresses, tabulate
from .product import Rows, multiply
from .target import CACHE_LINE, LANES, REGISTERS, operand_dtype, prefers_matrix_unit
from .tiles import SPAN, Matrix
from .vectors import (
    FP8,
    FP8_GAIN,
    clear,
    copy,
    load,
    load_scalar,
    narrow,
    outer_tile,
    prefetch,
    strips,
    to_pairs,
)

# A task makes a block of the output this large, summing over so many rows of the right operand at a time.
_BLOCK_ROWS, _BLOCK_COLUMNS, _DEPTH = 192, 512, 128
_HEIGHT, _VECTORS = 6, REGISTERS // 8  # the register tile
_STRIP = _VECTORS * LANES
_LEFT_STRIDE, _SUMS_STRIDE = _DEPTH * 4 + CACHE_LINE, _BLOCK_COLUMNS * 4 + CACHE_LINE
_LEFT_BYTES, _RIGHT_BYTES, _SUMS_BYTES = (
    _BLOCK_ROWS * _LEFT_STRIDE,
    _DEPTH * _BLOCK_COLUMNS * 4,
    _BLOCK_ROWS * _SUMS_STRIDE,
)


def input_gradient(gradient: Tensor, weight: Weight) -> Tensor:
    table, rows = tabulate((weight,)), gradient.reshape(-1, gradient.shape[-1]).contiguous()
    if table is None or rows.shape[1] != table.layout.rows or prefers_matrix_unit(rows.dtype, len(rows)):
        return reference.input_gradient(gradient, weight, dequantize)
    out = rows.new_empty(len(rows), table.layout.columns)
    _transposed(rows, table, [(0, len(rows))], out)
    return out.view(*gradient.shape[:-1], table.layout.columns)


def grouped_linear(x: Tensor, weights: Mapping[int, Weight], bounds: Tensor, transposed: bool = False) -> Tensor:
    table, edges = tabulate(weights.values()), bounds.tolist()
    if (
        table is None
        or x.shape[1] != (table.layout.rows if transposed else table.layout.columns)
        or not 0 <= edges[0] <= edges[-1] <= len(x)
    ):
        return reference.grouped_linear(x, weights, bounds, transposed)
    ranges, (_, rows, columns, _) = [(edges[group], edges[group + 1]) for group in weights], table.layout
    if not transposed and columns <= SPAN // 4:  # an adapter's second matrix, whose spans would be mostly padding
        turned = {
            group: Weight(reference.dequantize(weight, x.dtype).T.contiguous()) for group, weight in weights.items()
        }
        return grouped_linear(x, turned, bounds, transposed=True)

    x, is_covered = x.contiguous(), sum(stop - start for start, stop in ranges) == len(x)
    out = (x.new_empty if is_covered else x.new_zeros)(len(x), columns if transposed else rows)
    if transposed:
        _transposed(x, table, ranges, out)
    elif len(x):
        source = Rows(x.data_ptr(), x.dtype, len(x), columns * x.itemsize)
        multiply(source, table, consecutive_groups(ranges, len(x)), out.data_ptr())
    return out


def grouped_outer(left: Tensor, right: Tensor, bounds: Tensor, dtype: torch.dtype) -> Tensor:
    edges, height, width = bounds.tolist(), left.shape[1], right.shape[1]
    if left.dtype != right.dtype or dtype not in FLOATS or not 0 <= edges[0] <= edges[-1] <= len(left) == len(right):
        return reference.grouped_outer(left, right, bounds, dtype)
    if width < min(_STRIP, height):  # lanes belong on the longer side
        return grouped_outer(right, left, bounds, dtype).mT.contiguous()
    left, right, out = left.contiguous(), right.contiguous(), left.new_empty(len(edges) - 1, height, width, dtype=dtype)
    jobs = [
        (_row(left, start), _row(right, start), 0, _row(out, group), height, stop - start)
        for group, (start, stop) in enumerate(pairwise(edges))
    ]
    _launch(jobs, (1, height), width, 1, left.dtype, right.dtype, dtype)
    return out


def _transposed(x: Tensor, table: Table, ranges: list[tuple[int, int]], out: Tensor) -> None:
    dtype, rows, columns, block = table.layout
    jobs = [
        (_row(x, start), data, scales, _row(out, start), stop - start, rows)
        for (data, scales), (start, stop) in zip(addresses(table), ranges, strict=True)
    ]
    _launch(jobs, (rows, 1), columns, block[0], x.dtype, dtype, x.dtype)


def _row(tensor: Tensor, index: int) -> int:
    return tensor.data_ptr() + index * tensor.stride(0) * tensor.itemsize


def _launch(
    jobs: Sequence[tuple[int, ...]], left_strides: tuple[int, int], width: int, block_height: int,
    left: torch.dtype, right: torch.dtype, out: torch.dtype,
) -> None:  # fmt: skip
    """A job is the addresses of left, right, right's scales and out, then the height of out and the sum's depth."""
    left_row, out_row = left_strides[0] * left.itemsize, width * out.itemsize
    blocks = [
        (first + top * left_row, data, scales, target + top * out_row, min(height - top, _BLOCK_ROWS), depth)
        for first, data, scales, target, height, depth in jobs
        for top in range(0, height, _BLOCK_ROWS)
    ]
    table = np.array(blocks, np.int64).tobytes()
    _combine(
        len(blocks) * ceil_div(width, _BLOCK_COLUMNS), _LEFT_BYTES + _RIGHT_BYTES + _SUMS_BYTES, address_of(table),
        *left_strides, width, block_height, left_dtype=left, right_dtype=right, out_dtype=out,
        by_rows=left_strides[1] == 1,
    )  # fmt: skip


@Kernel
def _combine(
    task: Value, scratch: Value, table: Value, per_row: Value, per_step: Value, width: Value, block_height: Value,
    *, left_dtype: torch.dtype, right_dtype: torch.dtype, out_dtype: torch.dtype, by_rows: bool,
) -> None:  # fmt: skip
    """out[i, j] = Σ left[i, k] × right[k, j]"""
    operand, chunks = operand_dtype(left_dtype, right_dtype), ceil_div(width, _BLOCK_COLUMNS)
    left, data, scales, out, height, depth = (item(table, task // chunks * 6 + field) for field in range(6))
    right, first = Matrix(right_dtype, data, scales, width, block_height), task % chunks * _BLOCK_COLUMNS
    columns, padded_height = minimum(width - first, _BLOCK_COLUMNS), round_up(height, _HEIGHT)
    staged_left, staged_right, sums = scratch, scratch + _LEFT_BYTES, scratch + _LEFT_BYTES + _RIGHT_BYTES
    for row in loop(0, padded_height):
        clear(sums + row * _SUMS_STRIDE, round_up(columns, _STRIP))

    for top in loop(0, depth, _DEPTH):
        steps = minimum(depth - top, _DEPTH)
        words = ceil_div(steps * operand.itemsize, 4)
        for row in loop(0, padded_height):
            source = left + (minimum(row, height - 1) * per_row + top * per_step) * left_dtype.itemsize
            target = staged_left + row * _LEFT_STRIDE
            write(target + (words - 1) * 4, Value(F32(0)))  # an odd count leaves half a pair
            if by_rows:
                copy(left_dtype, source, operand, target, steps)
            else:
                for step in loop(0, steps):
                    value = load_scalar(left_dtype, source + step * per_step * left_dtype.itemsize)
                    write(target + step * operand.itemsize, narrow(operand, value))
        _stage_right(right, top, steps, first, columns, operand, staged_right)
        for column in loop(0, columns, _STRIP):
            for row in loop(0, height, _HEIGHT):
                strip = staged_right + column * (_DEPTH * 4)
                corner, own = sums + row * _SUMS_STRIDE + column * 4, staged_left + row * _LEFT_STRIDE
                terms = words, own, (_LEFT_STRIDE, 4), strip, _STRIP * 4
                outer_tile(operand, corner, _SUMS_STRIDE, (_HEIGHT, _VECTORS), True, *terms)

    for row in loop(0, height):
        copy(
            torch.float32,
            sums + row * _SUMS_STRIDE,
            out_dtype,
            out + (row * width + first) * out_dtype.itemsize,
            columns,
        )


def _stage_right(
    right: Matrix, top: Value, steps: Value, first: Value, columns: Value, operand: torch.dtype, staged: Value
) -> None:
    """Strip after strip, each with one line of words for every step, or for every two steps as BF16 pairs."""
    per_word, size = 4 // operand.itemsize, right.dtype.itemsize
    for word in loop(0, ceil_div(steps, per_word)):
        lines = [right.row(top + minimum(word * per_word + side, steps - 1)) for side in range(per_word)]
        for column in loop(0, columns, CACHE_LINE // size):
            for data, _ in lines:
                prefetch(data + (16 * right.width + first + column) * size, keep=True)
        for offset, count in strips(columns):
            vectors = [load(right.dtype, data + (first + offset) * size, count) for data, _ in lines]
            if right.dtype == FP8:
                gains = [read(scales + (first + offset) // SPAN * 4, F32) * FP8_GAIN for _, scales in lines]
                vectors = [vector * gain for vector, gain in zip(vectors, gains, strict=True)]
            target = staged + (offset // _STRIP * _DEPTH + word) * (_STRIP * 4) + offset % _STRIP * 4
            write(target, vectors[0] if per_word == 1 else to_pairs(vectors[0], vectors[1], interleave=True))
