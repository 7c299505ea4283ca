# mypy: allow-untyped-defs
"""How a kernel reads weights: one matrix, or a bank of like matrices through a table of their addresses."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from math import gcd
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats import BlockFp8
from .. import reference
from ..operands import Weight
from .device import cdiv, gpu_of, launch

_ELEMENTS = {
    torch.uint8: tl.uint8,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}

_UNSCALED_BLOCK = (128, 128)  # tiles are fitted to blocks, so plain matrices are tiled as the published ones

# A CUDA graph reads the tables that it was captured with and holds no reference to them. Each takes a few kilobytes.
_captured_tables: set[Tensor] = set()


class Matrix(NamedTuple):
    """A kernel's argument. In a bank, `data` and `scale` hold an address for each group, and 0 for an absent one."""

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

    def transposed(self) -> "Matrix":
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


def can_decode(weights: Iterable[Weight]) -> bool:
    return all(isinstance(weight.format, BlockFp8) or not weight.format.is_packed for weight in weights)


def rounds_to_powers_of_two(weight: Weight) -> bool:
    """Whether the scales of its quantized inputs do."""
    return isinstance(weight.format, BlockFp8) and weight.format.ue8m0


def matrix_of(weight: Weight) -> Matrix:
    stored = _stored_as(weight.data)
    return _describe(weight, weight.data if stored == weight.data.dtype else weight.data.view(stored), _scale(weight))


def banks_of(weights: Iterable[tuple[int, Weight]], groups: int) -> list[Matrix]:
    """A bank for each kind of weight; usually there is one. The addresses are read anew, so they are never stale."""
    examples = {}
    addresses: dict[tuple, array] = defaultdict(lambda: array("q", bytes(16 * groups)))
    for group, weight in weights:
        data, scale = weight.data, _scale(weight)
        kind = data.device, data.dtype, data.shape, data.stride(), weight.format, scale is None or scale.stride()
        examples[kind], table = weight, addresses[kind]
        table[group] = data.data_ptr()
        if scale is not None:
            table[groups + group] = scale.data_ptr()

    banks = []
    for kind, weight in examples.items():
        data, scale = _upload(addresses[kind].tobytes(), weight.data.device)
        if data.is_cuda and _is_capturing(data):
            _captured_tables.add(data)
        alignment = gcd(16, *addresses[kind][:groups])
        banks.append(_describe(weight, data, scale if weight.scales else None, alignment))
    return banks


@lru_cache(4096)
def _upload(addresses: bytes, device: torch.device) -> tuple[Tensor, ...]:
    """Keyed by numbers alone, so it keeps no weight alive."""
    return torch.frombuffer(bytearray(addresses), dtype=torch.int64).to(device).chunk(2)


def _is_capturing(table: Tensor) -> bool:
    with torch.cuda.device(table.device):
        return torch.cuda.is_current_stream_capturing()


def _stored_as(data: Tensor) -> torch.dtype:
    """Triton refuses the e4m3 type on a card without FP8 units, so there the codes travel as bytes."""
    return torch.uint8 if data.dtype == torch.float8_e4m3fn and not gpu_of(data).has_fp8 else data.dtype


def _scale(weight: Weight) -> Tensor | None:
    return weight.scales[0] if weight.scales else None


def _describe(weight: Weight, data: Tensor, scale: Tensor | None, alignment: int = 16) -> Matrix:
    scale_strides = weight.scales[0].stride() if weight.scales else (0, 0)
    block = weight.format.tile if weight.scales else _UNSCALED_BLOCK
    constants = map(tl.constexpr, (*block, _ELEMENTS[_stored_as(weight.data)], alignment))
    return Matrix._make((data, scale, *weight.data.shape, *weight.data.stride(), *scale_strides, *constants))


@triton.jit
def load(pointers, mask):
    return tl.load(pointers) if mask is None else tl.load(pointers, mask, 0.0)


@triton.jit
def locate(matrix, group):
    """Pointers to a group's data and scales. Without the hint, loads through a table would go byte by byte."""
    data = tl.multiple_of(tl.load(matrix.data + group).to(tl.pointer_type(matrix.element)), matrix.alignment)
    scale = data
    if matrix.scale is not None:
        scale = tl.load(matrix.scale + group).to(tl.pointer_type(tl.float32))
    return data, scale


@triton.jit
def decode(codes, dtype: tl.constexpr):
    if codes.dtype == tl.uint8:  # sign, exponent and mantissa in FP16's places give the value over 256
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7
        bits ^= (bits + 0x80) & 0x4000  # clears the sign's copy, but for the carry that only NaN makes
        codes = bits.to(tl.float16, bitcast=True) * 256.0
    if dtype == tl.bfloat16:  # from FP32, one instruction converts two values; from FP16, one
        codes = codes.to(tl.float32)
    return codes.to(dtype)


@triton.jit
def load_scales(matrix, scale, outputs, inputs, mask):
    rows, columns = outputs // matrix.block_outputs, inputs // matrix.block_inputs
    return load(scale + rows * matrix.scale_output_stride + columns * matrix.scale_input_stride, mask)


@triton.jit
def load_elements(matrix, data, outputs, inputs, mask):
    offsets = outputs.to(tl.int64) * matrix.output_stride + inputs.to(tl.int64) * matrix.input_stride
    return load(data + offsets, mask)


@triton.jit
def _dequantize(out, matrix, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (rows < matrix.outputs) & (columns < matrix.inputs)
    values = decode(load_elements(matrix, matrix.data, rows, columns, mask), tl.float32)
    values *= load_scales(matrix, matrix.scale, rows, columns, mask)
    tl.store(out + rows.to(tl.int64) * matrix.inputs + columns, values, mask)


def dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    if not isinstance(weight.format, BlockFp8):
        return reference.dequantize(weight, dtype)
    rows, columns = weight.data.shape
    out = weight.data.new_empty(rows, columns, dtype=dtype)
    launch(_dequantize, (cdiv(rows, 32), cdiv(columns, 128)), out, matrix_of(weight), ROWS=32, COLUMNS=128)
    return out
