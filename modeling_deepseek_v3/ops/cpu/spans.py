"""The code that decodes one span of a row, generated from a `Decoder`. The product loops know no more of a format."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, reduce
from operator import mul

import torch
from llvmlite import ir

from ...formats.coding import Number
from .decoder import Columns, Decoder
from .digits import digits_of
from .dots import look_up_bytes
from .language import (
    F32,
    I8,
    I32,
    Value,
    constant,
    maximum,
    minimum,
    read,
    shuffle,
    where,
)
from .permutes import Bytes, look_up, look_up_pairs, merge_bits, padded, shift_right
from .target import LANES
from .vectors import (
    FP8,
    FP8_GAIN,
    VECTOR,
    fp8_to_floats,
    fp8_to_pairs,
    load,
    split,
    to_pairs,
    widen,
)

_Cells = Sequence[tuple[Number, int]]  # for each lane a number, and the column that it is wanted for


class Span:
    """Gives any columns in any order. Those of `Decoder.order` cost least, and floats must come in theirs.

    A product may take finished `weights`. Or it multiplies bare `levels`, and applies `scales` and `offsets` to sums.
    """

    def __init__(self, decoder: Decoder, parts: Mapping[int, Bytes], row: Value) -> None:
        self._decoder, self._coding, self._parts, self._row = decoder, decoder.coding, parts, row
        self._float_type = decoder.dtypes[0] if decoder.coding.code.kind == "stored" else None
        self._chunks: dict[tuple[int, int], list[Value]] = {}

    def values(self, columns: Columns) -> Value:
        """In FP32, with the operations of the reference and so with its bits."""
        values, (scale, zero, offset) = self.bare(columns), self.factors(columns)
        if zero is not None:
            values = values - zero
        if scale is not None:
            values = values * (scale * FP8_GAIN if self._float_type == FP8 else scale)
        if offset is None:
            return values
        return values - offset if self._coding.subtracts_offsets else values + offset

    def weights(self, columns: Columns, operand: torch.dtype) -> Value:
        """The `values` as one vector of `operand`."""
        if not self._coding.scales:
            return self.levels(columns, operand)
        return _as_operand(self.values, columns)

    def levels(self, columns: Columns, operand: torch.dtype) -> Value:
        """One vector of `operand`."""
        if self._decoder.group == 1:  # no sum can be scaled
            return self.weights(columns, operand)
        if operand == torch.int8:
            return self.digits(columns)
        if operand == torch.bfloat16:
            if self._float_type == torch.bfloat16:
                return read(self._parts[0].address + 2 * columns[0], VECTOR)
            if self._float_type == FP8:
                return self._from_chunk(fp8_to_pairs, 64, columns)
            if self._decoder.code_bits <= 6:
                return look_up_pairs(self._table, self._fields(self._codes(columns), 2))
        return _as_operand(self.bare, columns)

    def digits(self, columns: Columns) -> Value:
        """The levels as bytes."""
        digits, codes = digits_of(self._decoder), self._fields(self._codes(columns), 1)
        codes = codes & (2**self._decoder.code_bits - 1)
        return look_up_bytes(digits.table, codes) if digits.table else codes ^ digits.flipped

    def scales(self, columns: Columns, operand: torch.dtype) -> Value | None:
        """For each lane of the `levels` of these columns."""
        scale = self.factors(columns[:: len(columns) // LANES])[0] if self._decoder.group > 1 else None
        if scale is not None and operand == torch.int8:
            return scale * digits_of(self._decoder).unit
        return scale * FP8_GAIN if scale is not None and (self._float_type, operand) == (FP8, torch.float32) else scale

    def offsets(self) -> list[Value]:
        """What each group's sum of activations is to be multiplied by."""
        scale, zero, offset = self._group_factors
        offset, is_subtracted = (offset, self._coding.subtracts_offsets) if zero is None else (zero * scale, True)
        assert offset is not None
        return [vector * -1.0 if is_subtracted else vector for vector in split(padded(offset))]

    def bare(self, columns: Columns) -> Value:
        """The levels in FP32. Those of FP8 lack FP8_GAIN, which `scales` makes up for."""
        if (dtype := self._float_type) == FP8 and LANES == 8:
            return self._from_chunk(fp8_to_floats, 32, columns)
        if dtype is not None:
            return self._from_chunk(lambda address: split(load(dtype, address, lanes=2 * LANES)), 2 * LANES, columns)
        if self._coding.levels or (LANES == 16 and self._decoder.code_bits <= 4):
            return look_up(self._table, self._fields(self._codes(columns), 4))
        return self._read(self._codes(columns))

    def factors(self, columns: Columns) -> Sequence[Value | None]:
        """The scale, the zero and the offset of each column, where the format has them."""
        if (group := self._decoder.group) == 1:
            return self._read_factors(columns)
        lanes = [column // group for column in columns]
        return [None if factor is None else shuffle(factor, factor, lanes) for factor in self._group_factors]

    @property
    def _table(self) -> Sequence[float]:
        return self._coding.levels or [code - self._coding.code.bias for code in range(2**self._decoder.code_bits)]

    def _codes(self, columns: Columns) -> _Cells:
        return [(self._coding.code, column) for column in columns]

    def _from_chunk(self, decode: Callable[[Value], list[Value]], count: int, columns: Columns) -> Value:
        """`decode` makes several vectors at once, of `count` floats in all."""
        first, within = columns[0] // count * count, columns[0] % count
        if (key := (first, len(columns))) not in self._chunks:
            self._chunks[key] = decode(self._parts[0].address + first * self._decoder.dtypes[0].itemsize)
        return self._chunks[key][within // len(columns)]

    @cached_property
    def _group_factors(self) -> Sequence[Value | None]:
        return self._read_factors(range(0, self._decoder.span, self._decoder.group))

    def _read_factors(self, columns: Sequence[int]) -> Sequence[Value | None]:
        """Offsets are stored like scales, so the two are decoded as one vector."""
        coding, count = self._coding, len(columns)

        def side_by_side(*numbers: Number) -> Value:
            return self._read([(number, column) for number in numbers for column in columns])

        if not coding.scales:
            return None, None, None
        both = reduce(mul, map(side_by_side, *filter(None, (coding.scales, coding.offsets))))
        scale = shuffle(both, both, range(count))
        return (
            scale / side_by_side(coding.divisor) if coding.divisor else scale,
            side_by_side(coding.zero) if coding.zero else None,
            shuffle(both, both, range(count, 2 * count)) if coding.offsets else None,
        )

    def _read(self, cells: _Cells) -> Value:
        """Numbers of one type, in FP32."""
        number = cells[0][0]
        if number.kind in ("stored", "float16"):
            dtype = self._decoder.dtypes[number.part] if number.kind == "stored" else torch.float16
            floats = widen(dtype, self._fields(cells, dtype.itemsize))
            return floats * FP8_GAIN if dtype == FP8 else floats
        is_down = number.kind == "down_rows"
        bits = number.pieces[0].width if is_down else sum(field.width for field in self._decoder.fields(*cells[0]))
        if bits == 8 and not is_down:
            integers = self._fields(cells, 1).cast("sext" if number.kind == "int8" else "zext", I32) - number.bias
        elif number.bias < 0:  # a zero that was stored less one wraps around
            integers = (self._fields(cells, 4) - number.bias) & (2**bits - 1)
        else:
            integers = (self._fields(cells, 4) & (2**bits - 1)) - number.bias
        if number.kind != "exponent":
            return integers.cast("sitofp", F32)
        subnormal = (integers * 0 + 1) << minimum(maximum(integers + 149, 0), 23)
        return where(integers > -127, (integers + 127) << 23, subnormal).view(F32)

    def _fields(self, cells: _Cells, size: int) -> Value:
        """Each cell's bits at the bottom of an integer of `size` bytes. Those above them are left as they come."""
        number, bits, filled, joined = cells[0][0], 8 * size, 0, None
        for fields in zip(*(self._decoder.fields(*cell) for cell in cells), strict=True):
            piece = self._parts[number.part].pick([field.start + field.bit // bits * size for field in fields], size)
            if size == 1 and fields[0].width == 1:  # a test costs less than shifting each byte by its own distance
                masks = constant(I8, [1 << field.bit % 8 for field in fields] * (len(piece) // len(fields)))
                piece = where((piece & masks).equals(0), piece * 0, -1)
            else:
                piece = shift_right(piece, [field.bit % bits - filled for field in fields])
            joined = piece if joined is None else merge_bits(joined, piece, filled)
            filled += fields[0].width
        assert joined is not None
        if number.kind == "down_rows":
            return joined >> (self._row * number.pieces[0].width % 32).cast("trunc", ir.IntType(bits))
        return joined


def _as_operand(floats: Callable[[Columns], Value], columns: Columns) -> Value:
    return floats(columns) if len(columns) == LANES else to_pairs(floats(columns[:LANES]), floats(columns[LANES:]))
