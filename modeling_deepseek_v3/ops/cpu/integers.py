"""x Wᵀ on rounded activations, for weights that are small integers: twice the rate of BF16 pairs.

A band of rows is decoded to bytes once for all its tokens, a panel at a time, with a row in each lane.
"""

from dataclasses import dataclass

from .abreast import BytesAbreast, SpanAbreast
from .decoder import LEAST_SPAN, MOST_PARTS, Decoder
from .digits import digits_of
from .dots import BYTES, PER_LANE, WORDS, add_dots
from .language import (
    F32,
    I8,
    I32,
    I64,
    Value,
    Variable,
    cases,
    ceil_div,
    constant,
    item,
    loop,
    minimum,
    read,
    where,
    write,
)
from .packing import Tokens
from .rounding import PanelRounding
from .rows import Matrix, fill_up
from .target import CACHE_LINE, LANES, REGISTERS, VECTOR_BYTES
from .tiles import Tile
from .vectors import VECTOR, fma, prefetch, spread

_VECTORS, _TOKENS = REGISTERS // 8, 3  # the register tile, once as integers and once as floats
BAND = _VECTORS * LANES
_DEPTH = 256  # columns of a panel, which stays in the first-level cache
_LINE = _VECTORS * VECTOR_BYTES  # four bytes, or a float, for each row
_PLACES = range(0, _LINE, VECTOR_BYTES)

# Scratch memory holds each row's address in each part, copies of partial spans, and the panel.
_COPIES, _COPY_BYTES = MOST_PARTS * BAND * 8, 2 * LEAST_SPAN + VECTOR_BYTES
_PANEL = _COPIES + MOST_PARTS * LANES * _COPY_BYTES
SCRATCH_BYTES = _PANEL + _DEPTH // 16 * (16 // PER_LANE + 2) * _LINE


def by_panels(matrix: Matrix, tokens: Tokens[PanelRounding], tile: Tile, scratch: Value) -> None:
    decoder, step = matrix.decoder, tokens.packing.step
    panel, turns = _Panel(scratch + _PANEL, decoder, tokens.packing), ceil_div(tokens.count, _TOKENS)
    for top in loop(0, tile.length, BAND):
        band = _Band(matrix, tile.first + top, tile.first + tile.length - 1, scratch)
        ahead = _Ahead(matrix, tile.first + top + BAND, ceil_div(tokens.width, step) * (turns + 1))
        for left in loop(0, tokens.width, _DEPTH):
            right, skipped = (
                minimum(left + _DEPTH, tokens.width),
                tokens.packing.spans(left) * tokens.packing.span_bytes,
            )
            for vector in loop(0, _VECTORS):
                for column in loop(left, right, decoder.span):
                    panel.fill(band.span(vector, column // decoder.span), (column - left) // step, vector, ahead)
            for token in loop(0, tokens.count, _TOKENS):
                for count in cases(minimum(tokens.count - token, _TOKENS), range(1, _TOKENS + 1)):
                    inputs = [tokens.row(token + index) + skipped for index in range(count)]
                    results = [tile.line(token + index) + top * 4 for index in range(count)]
                    panel.multiply(inputs, ceil_div(right - left, step), results, left > 0, ahead)


class _Band:
    """Rows from `first`, with their addresses in scratch memory. Those beyond `last` repeat it."""

    def __init__(self, matrix: Matrix, first: Value, last: Value, scratch: Value) -> None:
        self._matrix, self._first, self._last, self._scratch = matrix, first, last, scratch
        for row in loop(0, BAND):
            for part, line in matrix.row(minimum(first + row, last)).lines.items():
                write(scratch + (part * BAND + row) * 8, line)

    def span(self, vector: Value, index: Value) -> SpanAbreast:
        """A partial one is decoded from copies that zeros fill up, so nothing beyond a row is read."""
        matrix, decoder, parts = self._matrix, self._matrix.decoder, {}
        for part in decoder.numbers:
            table, offset = self._scratch + (part * BAND + vector * LANES) * 8, matrix.offset(part, index)
            length, rest = decoder.bytes_of(part, decoder.span), matrix.width - index * decoder.span
            if decoder.is_ragged and decoder.is_streamed(part):
                for lane in loop(0, where(rest < decoder.span, LANES, rest * 0)):
                    copy = self._scratch + _COPIES + (part * LANES + lane) * _COPY_BYTES
                    fill_up(item(table, lane) + offset, decoder.bytes_of(part, rest), copy, length)
                    write(table + lane * 8, copy - offset)
            parts[part] = BytesAbreast([item(table, lane) + offset for lane in range(LANES)], length)
        rows = minimum(constant(I64, range(LANES)) + (self._first + vector * LANES), self._last)
        return SpanAbreast(decoder, parts, rows + matrix.top)


class _Ahead:
    """Fetches the next band in so many equal shares, since a core stalls on a burst of fetches."""

    def __init__(self, matrix: Matrix, first: Value, shares: Value) -> None:
        lines = {part: line for part, line in matrix.row(first).lines.items() if matrix.decoder.is_streamed(part)}
        self._cursors = [(Variable(line), ceil_div(matrix.stride(part) * BAND, shares)) for part, line in lines.items()]

    def advance(self) -> None:
        for cursor, share in self._cursors:
            for offset in loop(0, share, CACHE_LINE):
                prefetch(cursor + offset, keep=True)
            cursor.set(cursor + share)


@dataclass(frozen=True)
class _Panel:
    """For each step: a line of bytes for every four columns, a line of scales, and perhaps one of offsets."""

    address: Value
    decoder: Decoder
    rounding: PanelRounding

    @property
    def _quads(self) -> int:
        return self.rounding.step // PER_LANE

    @property
    def _step_bytes(self) -> int:
        return (self._quads + 1 + self.decoder.has_offsets) * _LINE

    def fill(self, span: SpanAbreast, first_step: Value, vector: Value, ahead: _Ahead) -> None:
        corner = self.address + first_step * self._step_bytes + vector * VECTOR_BYTES
        for step in range(self.decoder.span // self.rounding.step):
            if step % _VECTORS == 0:  # so that decoding a panel counts as one turn of tokens
                ahead.advance()
            for line, value in enumerate(span.step(step)):
                write(corner + (step * self._step_bytes + line * _LINE), value)

    def multiply(self, inputs: list[Value], steps: Value, results: list[Value], adds: Value, ahead: _Ahead) -> None:
        sums = [[Variable(where(adds, read(line + place, VECTOR), 0.0)) for place in _PLACES] for line in results]
        for step in loop(0, steps):
            ahead.advance()
            spans = [x + step // self.rounding.steps * self.rounding.span_bytes for x in inputs]
            self._add_step(self.address + step * self._step_bytes, spans, step % self.rounding.steps, sums)
        for line, own in zip(results, sums, strict=True):
            for place, running in zip(_PLACES, own, strict=True):
                write(line + place, running)

    def _add_step(self, weights: Value, spans: list[Value], step: Value, sums: list[list[Variable]]) -> None:
        rounding, is_signed = self.rounding, digits_of(self.decoder).is_signed

        def number(span: Value, array: int) -> Value:
            return spread(read(rounding.number(span, array, step), I32 if array == rounding.STARTS else F32))

        dots = [[number(span, rounding.STARTS) if rounding.bias else Value(WORDS(None))] * _VECTORS for span in spans]
        for quad in range(self._quads):
            words = [spread(read(span + step * rounding.step + quad * PER_LANE, I32)) for span in spans]
            for vector, place in enumerate(_PLACES):
                codes = read(weights + (quad * _LINE + place), BYTES)
                for own, word in zip(dots, words, strict=True):
                    own[vector] = add_dots(own[vector], codes, word.view(I8, VECTOR_BYTES), is_signed)
        for span, own_dots, own_sums in zip(spans, dots, sums, strict=True):
            for place, dot, running in zip(_PLACES, own_dots, own_sums, strict=True):
                scales = weights + (self._quads * _LINE + place)
                running.set(fma(dot.cast("sitofp", F32), read(scales, VECTOR) * number(span, rounding.SCALES), running))
                if self.decoder.has_offsets:
                    running.set(fma(read(scales + _LINE, VECTOR), number(span, rounding.SUMS), running))
