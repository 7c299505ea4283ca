"""x Wᵀ on rounded activations, for weights that are small integers: twice the rate of BF16 pairs.

A band of rows is decoded to bytes once for all its tokens, a panel at a time, with a row in each lane. A token's result
has the same bits among any number of others.
"""

from dataclasses import dataclass

from .abreast import BytesAbreast, SpanAbreast, digits_of, quads_of
from .decoder import LEAST_SPAN, MOST_PARTS, Decoder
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
    when,
    where,
    write,
)
from .packing import Tokens
from .rounding import SCALES, STARTS, SUMS, Rounding
from .rows import Matrix, fill_up
from .target import CACHE_LINE, LANES, REGISTERS, VECTOR_BYTES
from .tiles import Tile
from .vectors import VECTOR, fma, prefetch, spread

_VECTORS, _TOKENS = REGISTERS // 8, 3  # the register tile, once as integers and once as floats
BAND = _VECTORS * LANES
_DEPTH = 256  # columns of a panel, which stays in the first-level cache
_LINE = _VECTORS * VECTOR_BYTES  # four bytes, or a float, for each row
_PANEL_BYTES = _DEPTH // 16 * (16 // PER_LANE + 2) * _LINE
_COPY_BYTES = 2 * LEAST_SPAN + VECTOR_BYTES
SCRATCH_BYTES = _PANEL_BYTES + MOST_PARTS * BAND * (8 + _COPY_BYTES)


def multiply(matrix: Matrix, tokens: Tokens, tile: Tile, scratch: Value) -> None:
    decoder, rounding = matrix.decoder, tokens.packing
    panel, lines = _Panel(scratch, decoder, rounding), scratch + _PANEL_BYTES
    spans, together = ceil_div(tokens.width, decoder.span), _DEPTH // decoder.span
    turns = ceil_div(spans, together) * (ceil_div(tokens.count, _TOKENS) + _VECTORS)
    for top in loop(0, tile.length, BAND):
        first, last = tile.first + top, tile.first + tile.length - 1
        for row in loop(0, BAND):
            for part, line in matrix.row(minimum(first + row, last)).lines.items():
                write(lines + (part * BAND + row) * 8, line)
        ahead = _Ahead(matrix, first + BAND, turns)
        for left in loop(0, spans, together):
            right = minimum(left + together, spans)
            for vector in loop(0, _VECTORS):
                ahead.advance()
                rows = minimum(constant(I64, range(LANES)) + (first + vector * LANES), last) + matrix.top
                for span in loop(left, right):
                    abreast = _span_abreast(matrix, lines + vector * (LANES * 8), rows, span)
                    panel.fill(abreast, span - left, vector)
            columns = minimum(right * decoder.span, tokens.width) - left * decoder.span
            for token in loop(0, tokens.count, _TOKENS):
                ahead.advance()
                for count in cases(minimum(tokens.count - token, _TOKENS), range(1, _TOKENS + 1)):
                    skipped = left * (decoder.span // LEAST_SPAN * rounding.run_bytes)
                    inputs = [tokens.row(token + index) + skipped for index in range(count)]
                    results = [tile.line(token + index) + top * 4 for index in range(count)]
                    panel.multiply(inputs, ceil_div(columns, rounding.step), results, adds=left > 0)


class _Ahead:
    """Fetches the next band in equal shares, since a core stalls on a burst of fetches."""

    def __init__(self, matrix: Matrix, first: Value, turns: Value) -> None:
        lines = matrix.row(first).lines
        parts = [part for part in lines if matrix.decoder.is_streamed(part)]
        self._cursors = [Variable(lines[part]) for part in parts]
        self._shares = [ceil_div(matrix.stride(part) * BAND, turns * CACHE_LINE) * CACHE_LINE for part in parts]

    def advance(self) -> None:
        for cursor, share in zip(self._cursors, self._shares, strict=True):
            for offset in loop(0, share, CACHE_LINE):
                prefetch(cursor + offset, keep=True)
            cursor.set(cursor + share)


def _span_abreast(matrix: Matrix, lines: Value, rows: Value, index: Value) -> SpanAbreast:
    decoder, parts = matrix.decoder, {}
    for part in decoder.numbers:
        table, offset = lines + part * BAND * 8, matrix.offset(part, index)
        length = decoder.bytes_of(part, decoder.span)
        if decoder.is_ragged and decoder.is_streamed(part):
            rest = matrix.width - index * decoder.span
            with when(rest < decoder.span):
                for lane in loop(0, LANES):
                    copy = lines + MOST_PARTS * BAND * 8 + (part * LANES + lane) * _COPY_BYTES
                    fill_up(item(table, lane) + offset, decoder.bytes_of(part, rest), copy, length)
                    write(table + lane * 8, copy - offset)
        parts[part] = BytesAbreast([item(table, lane) + offset for lane in range(LANES)], length)
    return SpanAbreast(decoder, parts, rows)


@dataclass(frozen=True)
class _Panel:
    """For each step: a line of bytes for every four columns, a line of scales, and perhaps one of offsets."""

    address: Value
    decoder: Decoder
    rounding: Rounding

    @property
    def _quads(self) -> int:
        return self.rounding.step // PER_LANE

    @property
    def _step_bytes(self) -> int:
        return (self._quads + 1 + self.decoder.has_offsets) * _LINE

    def fill(self, span: SpanAbreast, index: Value, vector: Value) -> None:
        quads, steps = quads_of(self.decoder, self.rounding.step), self.decoder.span // self.rounding.step
        corner = self.address + index * (steps * self._step_bytes) + vector * VECTOR_BYTES
        for step in range(steps):
            own = quads[step * self._quads :][: self._quads]
            for line, value in enumerate([*map(span.digits, own), *span.terms(own[0][0])]):
                write(corner + (step * self._step_bytes + line * _LINE), value)

    def multiply(self, inputs: list[Value], steps: Value, results: list[Value], adds: Value) -> None:
        rounding, is_signed, places = self.rounding, digits_of(self.decoder).is_signed, range(0, _LINE, VECTOR_BYTES)
        sums = [[Variable(where(adds, read(line + place, VECTOR), 0.0)) for place in places] for line in results]
        for step in loop(0, steps):
            weights, within = self.address + step * self._step_bytes, step % rounding.steps
            runs = [x + step // rounding.steps * rounding.run_bytes for x in inputs]

            def number(run: Value, array: int, kind=F32) -> Value:
                return spread(read(rounding.number(run, array, within), kind))

            dots = [[number(run, STARTS, I32) if rounding.bias else Value(WORDS(None))] * _VECTORS for run in runs]
            for quad in range(self._quads):
                words = [spread(read(run + within * rounding.step + quad * PER_LANE, I32)) for run in runs]
                for vector, place in enumerate(places):
                    codes = read(weights + (quad * _LINE + place), BYTES)
                    for own, word in zip(dots, words, strict=True):
                        own[vector] = add_dots(own[vector], codes, word.view(I8, VECTOR_BYTES), is_signed)
            for run, own_dots, own_sums in zip(runs, dots, sums, strict=True):
                for place, dot, running in zip(places, own_dots, own_sums, strict=True):
                    terms = weights + (self._quads * _LINE + place)
                    running.set(fma(dot.cast("sitofp", F32), read(terms, VECTOR) * number(run, SCALES), running))
                    if self.decoder.has_offsets:
                        running.set(fma(read(terms + _LINE, VECTOR), number(run, SUMS), running))
        for line, own_sums in zip(results, sums, strict=True):
            for place, running in zip(places, own_sums, strict=True):
                write(line + place, running)
