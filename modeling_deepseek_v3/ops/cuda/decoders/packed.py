# mypy: allow-untyped-defs
"""What the decoders of low-bit formats share: their argument, and the way from words to floats."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

WIDEST_STEP = 1024  # no tile has more columns


@dataclass(frozen=True)
class Packing:
    """What a decoder needs to know of a format, and what the choice of tiles does."""

    decoder: str
    coding: Any  # the decoder's own description of the format
    part_count: int  # of the first parts, which hold all that the values depend on
    step: int  # so many columns share all their factors: a power of two
    span: int  # a tile of so many columns uses every bit of the bytes of codes that it loads
    is_by_columns: bool = False  # neighbours in memory are rows, in words of eight
    least_alignment: int = 1  # of the first part's rows, in bytes


@dataclass(frozen=True)
class Layout:
    """What is known of a matrix when its kernel compiles."""

    packing: Packing
    elements: tuple[Any, ...]  # the type of each part
    alignment: int  # of the first part's rows, in bytes
    granule: int  # a power of two that divides the length of the axis along which the codes lie


class PackedMatrix(NamedTuple):
    """Its methods answer as those of `FloatMatrix` do."""

    data: Tensor  # the first of the parts
    parts: tuple[Tensor, ...]
    strides: tuple[int, ...]  # between the rows of each part; 0 if one element serves all
    outputs: int
    inputs: int
    decoder: Any  # this and the rest are `tl.constexpr`
    layout: Any
    is_transposed: Any = tl.constexpr(False)

    def transposed(self) -> "PackedMatrix":
        is_transposed = tl.constexpr(not self.is_transposed.value)
        return self._replace(outputs=self.inputs, inputs=self.outputs, is_transposed=is_transposed)

    @property
    def packing(self) -> Packing:
        return self.layout.value.packing

    @property
    def itemsize(self) -> int:
        """About the most bytes that are loaded ahead for a value: its code, and any factors of its own."""
        factors = sum(element.primitive_bitwidth // 8 for element in self.layout.value.elements[1:3])
        return 1 + factors // self.packing.step

    def can_begin_at(self, row: int) -> bool:
        return not self.packing.is_by_columns or row % 8 == 0

    def shares_scale(self, outputs: int, inputs: int) -> bool:
        return False

    def row_tile(self, inputs: int, most_outputs: int) -> tuple[int, int, int]:
        values = self._tile_values
        if self.packing.is_by_columns:  # a row is spread over the threads, so each input keeps its own sum
            return 64, values // 64, 1
        # A warp takes 1,024 codes of a row, 16 bytes a thread, and sums them at once, whatever their order.
        inputs = min(inputs, WIDEST_STEP)
        return max(min(2 * values // WIDEST_STEP, most_outputs), 4), inputs, inputs

    def thin_tile(self) -> tuple[int, int]:
        columns = max(self.packing.span, 128 if self.packing.step > 1 else 64)
        rows = self._tile_values // columns
        return (columns, rows) if self.is_transposed.value else (rows, columns)

    @property
    def _tile_values(self) -> int:
        """As many as four warps decode within their registers."""
        return 8192 if self.packing.step > 1 else 2048


@triton.jit
def multiple_of(count, FACTOR: tl.constexpr):
    """The same number, in a form from which the compiler can tell that loads are aligned."""
    return count // FACTOR * FACTOR


@triton.jit
def code_rows(parts, strides, rows, layout: tl.constexpr):
    """Pointers to rows of the first part."""
    ELEMENTS: tl.constexpr = layout.alignment * 8 // layout.elements[0].primitive_bitwidth
    return parts[0] + rows.to(tl.int64) * multiple_of(strides[0], ELEMENTS)


@triton.jit
def halve(words, SHIFT: tl.constexpr):
    """Each word, then its bits from SHIFT up, along the last axis. No value leaves its thread."""
    return tl.interleave(words, words >> SHIFT)


@triton.jit
def to_float(fields, BIAS: tl.constexpr):
    """Small unsigned integers, less BIAS. As the mantissa of 2²³ they need no slow conversion."""
    return (fields | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + BIAS)


@triton.jit
def spread(factors, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Each factor, for all the columns that share it."""
    STEPS: tl.constexpr = factors.shape[1]
    return tl.reshape(tl.broadcast_to(factors[:, :, None], (ROWS, STEPS, COLUMNS // STEPS)), (ROWS, COLUMNS))


@triton.jit
def steps_of(column, COLUMNS: tl.constexpr, STEP: tl.constexpr):
    """(1, steps): the first column of each span of a tile that shares its factors."""
    return column + STEP * tl.arange(0, (COLUMNS + STEP - 1) // STEP)[None, :]


@triton.jit
def named_groups(names, columns, column_end, GROUP: tl.constexpr):
    """The group of each column, from a part that names it. A wrong name cannot lead outside the scales."""
    groups = tl.load(names + columns, columns < column_end, 0).to(tl.int32)
    return tl.minimum(tl.maximum(groups, 0), (column_end - 1) // GROUP)
