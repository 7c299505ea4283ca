"""Where the rows of a stored matrix, and their spans, lie in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_

import torch

from .decoder import Decoder
from .language import (
    I8,
    I32,
    I64,
    Integer,
    Value,
    Variable,
    item,
    local,
    loop,
    minimum,
    read,
    when,
    write,
)
from .permutes import Bytes
from .spans import Span
from .target import CACHE_LINE, LANES, VECTOR_BYTES
from .vectors import (
    VECTOR,
    load_bits,
    prefetch,
)


@dataclass(frozen=True)
class Matrix:
    """A stored matrix as a kernel sees it, from a corner at row `top` and span `left`."""

    decoder: Decoder
    parts: Sequence[Value]
    width: Value
    band: Integer = 1
    bands: Integer = 1
    top: Integer = 0
    left: Integer = 0

    @classmethod
    def at(cls, decoder: Decoder, address: Value) -> "Matrix":
        """From the words of these fields, in their order, with the parts last."""
        width, band, bands, top, left, *parts = (item(address, word) for word in range(5 + len(decoder.dtypes)))
        return cls(decoder, parts, width, band, bands, 0 if decoder.is_transposed else top, left)

    def row(self, index: Value) -> "Row":
        index = index + self.top
        lines = {part: self.parts[part] + self.line(part, index) * self.stride(part) for part in self.decoder.numbers}
        return Row(self, index, lines)

    def stride(self, part: int) -> Value:
        return self.decoder.bytes_of(part, self.width)

    def offset(self, part: int, span: Value) -> Integer:
        """Where a span begins in a line of the part."""
        decoder = self.decoder
        every, length = decoder.numbers[part].every, decoder.bytes_of(part, decoder.span)
        return span // max(every // decoder.span, 1) * length if every else 0

    def line(self, part: int, row: Value) -> Value:
        """Which line of a part serves a row."""
        decoder = self.decoder
        number, sharing, names = decoder.numbers[part], decoder.sharing[part], decoder.coding.groups
        if sharing == "named" and names is not None:  # a file may name any line
            name = read(self.parts[names] + row * decoder.dtypes[names].itemsize, I32)
            return minimum(name.cast("zext", I64), self.bands - 1)
        if sharing == "own":
            return row // (32 // number.pieces[0].width) if number.kind == "down_rows" else row
        return row // self.band if sharing == "band" else row * 0


@dataclass(frozen=True)
class Row:
    matrix: Matrix
    index: Value
    lines: dict[int, Value]  # where it begins in each part

    def span(self, index: Value) -> Span:
        """Zeros fill up a partial one, and nothing beyond the row is read."""
        decoder, index, parts = self.matrix.decoder, index + self.matrix.left, {}
        rest = self.matrix.width - index * decoder.span
        for part, line in self.lines.items():
            start, length = Variable(line + self.matrix.offset(part, index)), decoder.bytes_of(part, decoder.span)
            present = decoder.bytes_of(part, rest) if decoder.is_ragged and decoder.is_streamed(part) else None
            # Masks are faster than a copy. But only AVX-512 has them for bytes, and floats are read by their address.
            if present is not None and (LANES < 16 or decoder.coding.code.kind == "stored"):
                with when(rest < decoder.span):
                    copy = local(length + VECTOR_BYTES)
                    fill_up(start, present, copy, length)
                    start.set(copy)
                present = None
            parts[part] = Bytes(Value(start.llvm), length, present)
        return Span(decoder, parts, self.index)

    def shares_scales(self, others: Sequence["Row"]) -> Value:
        part = self.matrix.decoder.coding.scales[0].part
        return reduce(and_, (self.lines[part].equals(other.lines[part]) for other in others))

    def prefetch(self, span: Value, rows_ahead: int, keep: bool) -> None:
        decoder = self.matrix.decoder
        for part in filter(decoder.is_streamed, self.lines):
            if decoder.sharing[part] == "own":
                lines_ahead = self.matrix.line(part, Value(I64(rows_ahead)))
                start = self.lines[part] + self.matrix.offset(part, span + self.matrix.left)
                start += self.matrix.stride(part) * lines_ahead
                for offset in range(0, decoder.bytes_of(part, decoder.span), CACHE_LINE):
                    prefetch(start + offset, keep)


def fill_up(address: Value, count: Value, copy: Value, length: int) -> None:
    """Copy `count` bytes, and zeros after them up to `length` and the end of its vector."""
    offsets = range(0, length, VECTOR_BYTES)
    if LANES == 16:  # only AVX-512 masks single bytes
        for offset in offsets:
            write(copy + offset, load_bits(torch.uint8, address + offset, count - offset, VECTOR_BYTES))
        return
    for offset in offsets:
        write(copy + offset, Value(VECTOR(None)))
    for byte in loop(0, count):
        write(copy + byte, read(address + byte, I8))
