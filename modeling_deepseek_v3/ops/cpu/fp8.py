"""Whole matrices to and from block FP8, bit for bit as `reference` does it."""

import torch
from torch import Tensor

from ...formats import BlockFp8, Format
from ...formats.fp8 import LARGEST
from .. import reference
from ..operands import FLOATS, Weight
from .language import F32, I32, Value, Variable, call, ceil_div, loop, maximum, minimum, read, write
from .launch import Kernel
from .matrices import lies_as_declared
from .target import LANES
from .vectors import FP8, FP8_GAIN, filled, load, store, strips

_ROWS_PER_TASK = 32


def quantize(matrix: Tensor, format: Format) -> Weight:
    if not isinstance(format, BlockFp8):
        return reference.quantize(matrix, format)
    matrix = matrix.contiguous()
    largest = matrix.new_zeros(format.grid(matrix.shape), dtype=torch.float32)
    _largest(len(largest), 0, matrix.data_ptr(), largest.data_ptr(), *matrix.shape, *format.block, dtype=matrix.dtype)
    scale, codes = format.scales_for(largest), torch.empty_like(matrix, dtype=FP8)
    _convert(matrix, scale, format.block, codes)
    return Weight(codes, (scale,), format)


def dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    if not (isinstance(weight.format, BlockFp8) and dtype in FLOATS and lies_as_declared(weight)):
        return reference.dequantize(weight, dtype)
    matrix = weight.data.new_empty(weight.shape, dtype=dtype)
    _convert(weight.data, weight.scales[0], weight.format.block, matrix)
    return matrix


def _convert(source: Tensor, scale: Tensor, block: tuple[int, int], target: Tensor) -> None:
    _rescale(
        ceil_div(len(source), _ROWS_PER_TASK), 0, source.data_ptr(), scale.data_ptr(), target.data_ptr(),
        *source.shape, *block, source_dtype=source.dtype, target_dtype=target.dtype,
    )  # fmt: skip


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
def _rescale(
    task: Value, _: Value, source: Value, scales: Value, target: Value, rows: Value, columns: Value, height: Value,
    width: Value, *, source_dtype: torch.dtype, target_dtype: torch.dtype,
) -> None:  # fmt: skip
    for row in loop(task * _ROWS_PER_TASK, minimum((task + 1) * _ROWS_PER_TASK, rows)):
        own_scales = scales + row // height * ceil_div(columns, width) * 4
        for block in loop(0, ceil_div(columns, width)):
            scale, first = read(own_scales + block * 4, F32), row * columns + block * width
            for offset, count in strips(minimum(columns - block * width, width)):
                value = load(source_dtype, source + (first + offset) * source_dtype.itemsize, count)
                if source_dtype == FP8:
                    value = value * FP8_GAIN * scale
                else:
                    value = minimum(maximum(value / scale, -LARGEST), LARGEST)
                store(target_dtype, target + (first + offset) * target_dtype.itemsize, value, count)
