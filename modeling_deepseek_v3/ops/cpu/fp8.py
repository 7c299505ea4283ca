"""Whole matrices to and from block FP8, bit for bit as `reference` does it."""

import torch
from torch import Tensor

from ...architecture import Block, scale_shape
from .. import reference
from ..operands import FLOATS, Weight
from .language import F32, I32, Value, Variable, call, ceil_div, loop, maximum, minimum, read, where, write
from .launch import Kernel
from .target import LANES
from .vectors import FP8, FP8_GAIN, filled, load, load_bits, store, strips, widen

_ROWS_PER_TASK = 32


def quantize(matrix: Tensor, block: Block, ue8m0: bool = False) -> tuple[Tensor, Tensor]:
    matrix = matrix.contiguous()
    rows, columns = matrix.shape
    largest = matrix.new_zeros(scale_shape(matrix.shape, block), dtype=torch.float32)
    _largest(len(largest), 0, matrix.data_ptr(), largest.data_ptr(), rows, columns, *block, dtype=matrix.dtype)
    scale, codes = reference.block_scale(largest, ue8m0), torch.empty_like(matrix, dtype=FP8)
    _convert(matrix, scale, block, codes)
    return codes, scale


def dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    codes, scale = weight.data, weight.scale
    if (
        scale is None
        or not (codes.is_cpu and scale.is_cpu and dtype in FLOATS)
        or (codes.dtype, scale.dtype, scale.shape) != (FP8, torch.float32, scale_shape(codes.shape, weight.block))
    ):
        return reference.dequantize(weight, dtype)
    matrix = codes.new_empty(codes.shape, dtype=dtype)
    _convert(codes.contiguous(), scale.contiguous(), weight.block, matrix)
    return matrix


def _convert(source: Tensor, scale: Tensor, block: Block, target: Tensor) -> None:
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
                bits = load_bits(source_dtype, source + (first + offset) * source_dtype.itemsize, count)
                value = widen(source_dtype, bits)
                if source_dtype == FP8:
                    value = where((bits & 0x7F).equals(0x7F), torch.nan, value * FP8_GAIN * scale)
                else:
                    value = minimum(maximum(value / scale, -reference.FP8_MAX), reference.FP8_MAX)
                store(target_dtype, target + (first + offset) * target_dtype.itemsize, value, count)
