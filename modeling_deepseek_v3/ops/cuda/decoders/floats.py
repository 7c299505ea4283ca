# mypy: allow-untyped-defs
"""The decoder of matrices that have an element for each value: plain floats, and FP8 with a scale for each block."""

from math import gcd
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class FloatMatrix(NamedTuple):
    data: Tensor
    scale: Tensor | None
    outputs: int
    inputs: int
    output_stride: int
    input_stride: int
    scale_output_stride: int
    scale_input_stride: int
    block_outputs: Any  # this and the rest are `tl.constexpr`
    block_inputs: Any
    element: Any
    alignment: Any  # of a bank's addresses, in bytes
    decoder: Any

    def transposed(self) -> "FloatMatrix":
        return self._replace(
            outputs=self.inputs,
            inputs=self.outputs,
            output_stride=self.input_stride,
            input_stride=self.output_stride,
            scale_output_stride=self.scale_input_stride,
            scale_input_stride=self.scale_output_stride,
            block_outputs=self.block_inputs,
            block_inputs=self.block_outputs,
        )

    @property
    def block(self) -> tuple[int, int]:
        return self.block_outputs.value, self.block_inputs.value

    @property
    def itemsize(self) -> int:
        return self.element.value.primitive_bitwidth // 8

    def can_begin_at(self, row: int) -> bool:
        """Whether the decoder takes a tile whose first row is this one."""
        return True

    def shares_scale(self, outputs: int, inputs: int) -> bool:
        """Whether every tile of this size has one scale, which can then be applied to the tile's product."""
        return self.scale is not None and self.block[0] % outputs == self.block[1] % inputs == 0

    def row_tile(self, inputs: int, most_outputs: int) -> tuple[int, int, int]:
        """The outputs, inputs and run of a product with one row, which has `inputs` after padding."""
        # Many small programs, each asking for all its bytes at once, keep the memory busy even for a small matrix.
        inputs = min(inputs, 2048)
        return gcd(8192 // inputs, self.block[0]), inputs, gcd(8, inputs, self.block[1])

    def thin_tile(self) -> tuple[int, int]:
        """The most outputs, and the inputs, of a product with few rows."""
        return 128, 128 if self.itemsize == 1 else 64


@triton.jit
def load(pointers, mask):
    return tl.load(pointers) if mask is None else tl.load(pointers, mask, 0.0)


@triton.jit
def look_up(table, group, element: tl.constexpr, ALIGNMENT: tl.constexpr):
    """Without the hint, loads through a table would go byte by byte."""
    return tl.multiple_of(tl.load(table + group).to(tl.pointer_type(element)), ALIGNMENT)


@triton.jit
def convert(codes, dtype: tl.constexpr):
    """Bytes are taken as e4m3."""
    if codes.dtype == tl.uint8:  # sign, exponent and mantissa in FP16's places give the value over 256
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7
        bits ^= (bits + 0x80) & 0x4000  # clears the sign's copy, but for the carry that only NaN makes
        codes = bits.to(tl.float16, bitcast=True) * 256.0
    if dtype == tl.bfloat16:  # from FP32, one instruction converts two values; from FP16, one
        codes = codes.to(tl.float32)
    return codes.to(dtype)


@triton.jit
def locate(matrix, group):
    data = matrix.data if group is None else look_up(matrix.data, group, matrix.element, matrix.alignment)
    scale = data
    if matrix.scale is not None:
        scale = matrix.scale if group is None else look_up(matrix.scale, group, tl.float32, 4)
    return data, scale


@triton.jit
def load_scales(matrix, scale, outputs, inputs, mask):
    rows, columns = outputs // matrix.block_outputs, inputs // matrix.block_inputs
    return load(scale + rows * matrix.scale_output_stride + columns * matrix.scale_input_stride, mask)


@triton.jit
def _load_elements(matrix, data, outputs, inputs, mask):
    offsets = outputs.to(tl.int64) * matrix.output_stride + inputs.to(tl.int64) * matrix.input_stride
    return load(data + offsets, mask)


@triton.jit
def decode_rows(matrix, parts, first, start, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, RUN: tl.constexpr):
    outputs = first + tl.arange(0, OUTPUTS)[:, None]
    inputs = tl.max_contiguous(start + tl.arange(0, INPUTS), RUN)[None, :]
    mask = (inputs < matrix.inputs) & (outputs < matrix.outputs)
    return convert(_load_elements(matrix, parts[0], outputs, inputs, mask), tl.float32)


@triton.jit
def scale_runs(matrix, parts, sums, first, start, RUN: tl.constexpr):
    if matrix.scale is not None:
        runs = start + RUN * tl.arange(0, sums.shape[1])[None, :]
        sums *= load_scales(matrix, parts[1], first, runs, runs < matrix.inputs)
    return sums


@triton.jit
def decode_tile(
    matrix, parts, first, last, start, stop, dtype: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, IS_WHOLE: tl.constexpr, SHARES_SCALE: tl.constexpr,
):  # fmt: skip
    outputs, inputs = first + tl.arange(0, OUTPUTS)[None, :], start + tl.arange(0, INPUTS)[:, None]
    mask = None if IS_WHOLE else (inputs < stop) & (outputs < last)
    codes = _load_elements(matrix, parts[0], outputs, inputs, mask)
    if matrix.scale is None:
        values = codes.to(dtype)
    elif SHARES_SCALE:
        values = convert(codes, dtype)
    else:
        values = (convert(codes, tl.float32) * load_scales(matrix, parts[1], outputs, inputs, mask)).to(dtype)
    return values
