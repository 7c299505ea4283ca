"""All that is known of a stored matrix while compiling: where the numbers of one span of a row lie.

Every format is put as a `Coding`, floats and block FP8 included. `spans` turns that into code.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

import torch

from ...formats import BlockFp8, Format
from ...formats.coding import Bits, Coded, Coding, Number
from ...formats.transposed import AWQ_PLACES, Awq, Gptq
from ..operands import FLOATS
from .language import ceil_div
from .target import LANES, VECTOR_BYTES, operand_dtype
from .vectors import FP8

LEAST_SPAN = 128
MOST_PARTS = 4
BAND_ROWS = 8  # where each column has its own scale, rows come in multiples of this, and so do their bands
# Columns that share a scale fill whole lanes, and whole vectors of activations where those are summed.
_LEAST_GROUP = 16
_NIBBLES = (Bits(4),)

Columns = tuple[int, ...]
# Which line of a part serves a row: its own, the only one, that of its band of rows, or the one that a part names.
Sharing = Literal["own", "all", "band", "named"]


class Field(NamedTuple):
    """Some bits of a number, `bit` bits after byte `start` of a span."""

    start: int
    bit: int
    width: int


@dataclass(frozen=True, eq=False)
class Decoder:
    """Equal decoders are one object. Rows and columns are those of the matrix as it is stored."""

    coding: Coding
    dtypes: tuple[torch.dtype, ...]  # of the parts
    sharing: tuple[Sharing, ...]
    is_ragged: bool = False  # rows end within a span
    is_transposed: bool = False  # a row is an input
    nibbles: Columns | None = None  # which one of a word holds each of its columns, if they are not in order

    @cached_property
    def span(self) -> int:
        return _span_of(self.coding)

    @cached_property
    def numbers(self) -> dict[int, Number]:
        """One for each part that has any."""
        return {number.part: number for number in (*_factors(self.coding), self.coding.code)}

    @cached_property
    def group(self) -> int:
        """So many columns have the same scale, zero and offset."""
        return min([self.span, *(number.every for number in _factors(self.coding) if number.every)])

    @property
    def code_bits(self) -> int:
        return self._bits(self.coding.code)

    @property
    def has_offsets(self) -> bool:
        """Whether a product with bare levels lacks a term in the sum of each group's activations."""
        return self.group > 1 and bool(self.coding.offsets or self.coding.zero)

    def is_streamed(self, part: int) -> bool:
        """Whether a span has more than one number in the part."""
        return 0 < self.numbers[part].every < self.span

    def operand(self, activations: torch.dtype) -> torch.dtype:
        """Every level of an integer code is a BF16 value."""
        return operand_dtype(activations, self.dtypes[0] if self.coding.code.kind == "stored" else torch.bfloat16)

    def bytes_of(self, part: int, columns: Any) -> Any:
        """What so many columns of a row take."""
        if block := self.coding.block:
            return columns // block[0] * block[1]
        number = self.numbers[part]
        count = ceil_div(columns, number.every) if number.every else 1
        return count * (32 if number.kind == "down_rows" else self._bits(number)) // 8

    def fields(self, number: Number, column: int) -> list[Field]:
        """Those of a column of the span, from the lowest bits."""
        columns, size = self.coding.block or (self.span, 0)
        block, index = column // columns * size, column % columns // (number.every or columns)
        if number.kind in ("stored", "down_rows"):
            width = 8 * self.dtypes[number.part].itemsize
            return [Field(0, index * width, width)]
        start = block + number.pieces[0].start
        if number.kind in ("low_nibbles", "high_nibbles"):
            return [Field(start, 8 * index + 4 * (number.kind == "high_nibbles"), 4)]
        if number.kind in ("six_scales", "six_offsets"):
            side = int(number.kind == "six_offsets")
            own, shared = 8 * (4 * side + index % 4), 8 * (8 + index % 4) + 4 * side
            low, high = (own, own + 4) if index < 4 else (shared, own + 6)
            return [Field(start, low, 4), Field(start, high, 2)]
        if self.nibbles:
            index += self.nibbles[index % 8] - index % 8
        return [Field(block + bits.start, _bit_of(bits, index), bits.width) for bits in number.pieces]

    def order(self, operand: torch.dtype, group: int) -> list[list[Columns]]:
        """The columns of each vector of `operand`, in runs of vectors whose lanes lie in the same groups.

        Small codes stay in the element of the register that they were loaded into, so that a vector costs one shift.
        """
        size, columns = operand.itemsize, range(self.span)
        places = [(0, column) for column in columns]
        if self.code_bits < 8 and self.group > 1:
            lowest = [self.fields(self.coding.code, column)[0] for column in columns]
            elements = [field.start + field.bit // (8 * size) * size for field in lowest]
            ranks = {element: rank for rank, element in enumerate(sorted(set(elements)))}
            places = [
                (ranks[element] * size // VECTOR_BYTES, field.bit % (8 * size) * self.span + ranks[element])
                for element, field in zip(elements, lowest, strict=True)
            ]
        ordered, count = sorted(columns, key=places.__getitem__), VECTOR_BYTES // size
        runs: dict[Columns, list[Columns]] = {}
        for vector in (tuple(ordered[first : first + count]) for first in range(0, self.span, count)):
            groups = tuple(column // group for column in vector) if group > 1 else ()
            runs.setdefault(groups, []).append(vector)
        return list(runs.values())

    def in_order(self) -> list[Columns]:
        """The columns of the span, as FP32 vectors."""
        return [tuple(range(first, first + LANES)) for first in range(0, self.span, LANES)]

    def _bits(self, number: Number) -> int:
        return sum(bits.width for bits in number.pieces) or 8 * self.dtypes[number.part].itemsize


class Storage(NamedTuple):
    """A decoder, and the sizes that its kernels learn only when they run."""

    decoder: Decoder
    shape: tuple[int, int]  # outputs and inputs
    width: int  # of a stored row
    band: int  # rows
    bands: int


_decoder = cache(Decoder)


@cache
def storage_of(format: Format, *facts: Any) -> Storage | None:
    """From the dtype and the shape of each part in turn. None unless kernels can read parts like these."""
    dtypes, shapes = facts[::2], facts[1::2]
    if len(shapes[0]) != 2 or not all(shapes[0]) or (coding := _coding_of(format, dtypes[0])) is None:
        return None
    outputs, inputs = format.shape_of(shapes[0])
    parts, span = format.parts((outputs, inputs)), _span_of(coding)
    if len(parts) != len(dtypes) or not format.fits((outputs, inputs)):
        return None
    numbers = [coding.code, *_factors(coding)]
    used = 1 + max(coding.groups or 0, *(number.part for number in numbers))
    for part, dtype, shape in zip(parts[:used], dtypes, shapes, strict=False):
        has_shape = shape == part.shape or (part.is_whole and shape.numel() == 1)
        if not has_shape or str(dtype).removeprefix("torch.") not in (part.dtype, *part.other_dtypes):
            return None
    if any(number.kind == "stored" and dtypes[number.part] not in (*FLOATS, FP8) for number in numbers):
        return None

    if isinstance(format, Awq | Gptq):
        if format.group % BAND_ROWS:
            return None
        shared: Sharing = "band" if coding.groups is None else "named"
        nibbles = AWQ_PLACES if isinstance(format, Awq) else None
        decoder = _decoder(coding, dtypes[:used], ("own", shared, shared), outputs % span > 0, True, nibbles)
        return Storage(decoder, (outputs, inputs), outputs, format.group or inputs, shapes[1][0])
    groups = [number.every for number in _factors(coding)]
    if coding.groups is not None or any(group % _LEAST_GROUP or (group % span and span % group) for group in groups):
        return None
    sharing = tuple("all" if part.is_whole else "own" for part in parts[:used])
    sharing = ("own", "band") if isinstance(format, BlockFp8) else sharing
    decoder = _decoder(coding, dtypes[:used], sharing, inputs % span > 0)
    return Storage(decoder, (outputs, inputs), inputs, format.tile[0], ceil_div(outputs, format.tile[0]))


def _coding_of(format: Format, dtype: torch.dtype) -> Coding | None:
    stored = Number("stored")
    if isinstance(format, Coded):
        is_int8 = format.coding.code == stored and dtype == torch.int8
        return format.coding._replace(code=Number("int8", (Bits(8),))) if is_int8 else format.coding
    if isinstance(format, BlockFp8):
        return Coding(stored, (Number("stored", part=1, every=format.block[1]),))
    if isinstance(format, Awq):
        return Coding(Number("unsigned", _NIBBLES), (stored._replace(part=1),), zero=Number("unsigned", _NIBBLES, 2))
    if isinstance(format, Gptq):
        zero, groups = Number("unsigned", _NIBBLES, 2, bias=-format.zero_bias), 3 if format.has_groups else None
        return Coding(Number("down_rows", _NIBBLES), (stored._replace(part=1),), zero=zero, groups=groups)
    return None if format.is_packed else Coding(stored, ())


def _span_of(coding: Coding) -> int:
    return max(LEAST_SPAN, coding.block[0] if coding.block else 0)


def _factors(coding: Coding) -> list[Number]:
    return [number for number in (*coding.scales, *coding.offsets, coding.zero, coding.divisor) if number]


def _bit_of(bits: Bits, index: int) -> int:
    if bits.width >= 8:
        return index * bits.width
    run, within = divmod(index, bits.run * 8 // bits.width)
    return 8 * (run * bits.run + within % bits.run) + within // bits.run * bits.width
