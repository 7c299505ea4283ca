"""Whole matrices to block FP8, bit for bit as `reference` does it."""

import torch
from torch import Tensor

from ...formats import BlockFp8, Format
from ...formats.fp8 import LARGEST
from .. import reference
from ..operands import Weight
from .language import F32, I32, Value, Variable, call, ceil_div, loop, maximum, minimum, read, write
from .launch import Kernel
from .target import LANES
from .vectors import FP8, filled, load, store, strips

_ROWS_PER_TASK = 32


def quantize(matrix: Tensor, format: Format) -> Weight:
    if not isinstance(format, BlockFp8):
        return reference.quantize(matrix, format)
    matrix = matrix.contiguous()
    largest = matrix.new_zeros(format.grid(matrix.shape), dtype=torch.float32)
    _largest(len(largest), 0, matrix.data_ptr(), largest.data_ptr(), *matrix.shape, *format.block, dtype=matrix.dtype)
    scale, codes = format.scales_for(largest), torch.empty_like(matrix, dtype=FP8)
    _encode(
        ceil_div(len(matrix), _ROWS_PER_TASK), 0, matrix.data_ptr(), scale.data_ptr(), codes.data_ptr(), *matrix.shape,
        *format.block, dtype=matrix.dtype,
    )  # fmt: skip
    return Weight(codes, (scale,), format)


@Kernel
def _largest(
    task: Value, _: Value, matrix: Value, largest: Value, rows: Value, columns: Value, height: Value, width: Value,
    *, dtype: torch.dtype,
) -> None:  # fmt: skip
    """Magnitudes are compared as integers, where NaN is the largest."""
    for row in loop(task * height, minimum((task + 1) * height, rows)):
        for left in loop(0, columns, width):
            most = Variable(filled(0).view(I32))
            for offset, count in strips(minimum(columns - left, width)):
                value = load(dtype, matrix + (row * columns + left + offset) * dtype.itemsize, count)
                most.set(maximum(most, value.view(I32) & 0x7FFFFFFF))
            cell = largest + (task * ceil_div(columns, width) + left // width) * 4
            write(cell, maximum(read(cell, I32), call(f"llvm.vector.reduce.smax.v{LANES}i32", I32, most)))


@Kernel
def _encode(
    task: Value, _: Value, source: Value, scales: Value, target: Value, rows: Value, columns: Value, height: Value,
    width: Value, *, dtype: torch.dtype,
) -> None:  # fmt: skip
    for row in loop(task * _ROWS_PER_TASK, minimum((task + 1) * _ROWS_PER_TASK, rows)):
        own_scales = scales + row // height * ceil_div(columns, width) * 4
        for block in loop(0, ceil_div(columns, width)):
            scale, first = read(own_scales + block * 4, F32), row * columns + block * width
            for offset, count in strips(minimum(columns - block * width, width)):
                value = load(dtype, source + (first + offset) * dtype.itemsize, count) / scale
                store(FP8, target + first + offset, minimum(maximum(value, -LARGEST), LARGEST), count)
