"""Sums along the rows of a stored matrix: tile[token, row] = Σ token[column] × matrix[row, column], in FP32.

Lanes run along the inner axis of both operands, so neither is ever transposed.
"""

import torch

from .language import Value, Variable, cases, ceil_div, loop, minimum, read, when, where, write
from .packing import Packing, Tokens
from .rounding import StreamRounding
from .rows import Matrix, Row
from .spans import Span
from .target import REGISTERS, VECTOR_BYTES
from .tiles import Tile
from .vectors import VECTOR, filled, fma, multiply_add, totals

Form = Packing | StreamRounding

_CACHED_INPUT_BYTES = 2**15
_PREFETCH_BYTES = 8192  # in flight over all the streams

_PANEL_ROWS, _PANEL_TOKENS = REGISTERS // 4, 3
SCRATCH_BYTES = _PANEL_ROWS * 4096


def stream(matrix: Matrix, tokens: Tokens[Form], count: int, tile: Tile, carried: Value) -> None:
    """For a few tokens, weights are decoded in registers as they stream in. Each token gets the same bits.

    A core draws more from memory on several streams than on one, so the rows that go together lie far apart. Long rows
    go in passes over a band of them, which keeps the tokens' part of each pass in the first-level cache.
    """
    decoder, packing, rows = matrix.decoder, tokens.packing, tile.length
    streams, spans = 4 if count == 1 else 2, packing.spans(tokens.width)
    inputs, apart = [tokens.row(token) for token in range(count)], ceil_div(rows, streams)
    depth = _pass_depth(spans, _CACHED_INPUT_BYTES // count // packing.span_bytes) if count > 2 else spans
    ahead = where(depth < spans, 2 * spans, _PREFETCH_BYTES // streams // decoder.bytes_of(0, decoder.span))
    state_bytes = count * streams * VECTOR_BYTES
    band = SCRATCH_BYTES // state_bytes
    for band_top in loop(0, apart, band):
        for left in loop(0, spans, depth):
            for top in loop(band_top, minimum(band_top + band, apart)):
                chosen = [minimum(top + stream * apart, rows - 1) for stream in range(streams)]
                slots = [carried + (top - band_top) * state_bytes + at for at in range(0, state_bytes, VECTOR_BYTES)]
                flat = [Variable(where(left > 0, read(slot, VECTOR), 0.0)) for slot in slots]
                sums = [flat[token * streams :][:streams] for token in range(count)]
                lines = [matrix.row(tile.first + row) for row in chosen]
                for span in loop(left, minimum(left + depth, spans)):
                    _add_spans(lines, span, ahead, tokens, inputs, sums)
                with when(left + depth < spans):
                    for slot, running in zip(slots, flat, strict=True):
                        write(slot, running)
                with when(left + depth >= spans):
                    for token, results in enumerate([totals(own) for own in sums]):
                        for stream, row in enumerate(chosen):
                            write(tile.line(token) + row * 4, results.lane(stream))


def _pass_depth(spans: Value, most: int) -> Value:
    """Passes of about equal length."""
    return ceil_div(spans, ceil_div(spans, most))


def _add_spans(
    rows: list[Row], span: Value, ahead: Value, tokens: Tokens[Form], inputs: list[Value], sums: list[list[Variable]]
) -> None:
    packing, decoder = tokens.packing, rows[0].matrix.decoder
    together = 2 if 1 < len(inputs) <= REGISTERS // 4 else 1  # rows that share each load of x
    activations = [x + span * packing.span_bytes for x in inputs]
    group_sums = [packing.sums(x, span, tokens.width) for x in inputs]
    for some in (slice(first, first + together) for first in range(0, len(rows), together)):
        for row in rows[some]:
            row.prefetch(span + ahead, 0, keep=False)
        spans, own_sums = [row.span(span) for row in rows[some]], [own[some] for own in sums]
        _add_levels(spans, packing, activations, own_sums)
        if decoder.has_offsets:
            _add_offsets(spans, group_sums, own_sums)


def _add_levels(spans: list[Span], form: Form, inputs: list[Value], sums: list[list[Variable]]) -> None:
    """A run is summed apart and then scaled, which also keeps its additions from waiting on earlier runs'."""
    # As many weights as registers hold beside the sums. With many tokens, long chains of additions stall Zen 5.
    operand = form.operand
    step, offset = 4 if operand != torch.float32 and len(inputs) <= 4 else 2, 0
    for number, run in enumerate(form.runs):
        parts = [[form.start(x, number)] * len(spans) for x in inputs]
        scales = [span.scales(run[0], operand) for span in spans]
        for first in range(0, len(run), step):
            decoded = [[span.levels(columns, operand) for columns in run[first : first + step]] for span in spans]
            for x, own_parts, own_sums in zip(inputs, parts, sums, strict=True):
                for row, (vectors, scale) in enumerate(zip(decoded, scales, strict=True)):
                    for index, vector in enumerate(vectors, first):
                        activation = read(x + (offset + index * VECTOR_BYTES), VECTOR)
                        own_parts[row] = form.multiply_add(vector, activation, own_parts[row])
                    if first + step >= len(run):
                        factors = form.factors(x, number, own_parts[row], filled(1) if scale is None else scale)
                        own_sums[row].set(fma(*factors, own_sums[row]))
        offset += len(run) * VECTOR_BYTES


def _add_offsets(spans: list[Span], group_sums: list[Value], sums: list[list[Variable]]) -> None:
    for row, span in enumerate(spans):
        for index, offsets in enumerate(span.offsets()):
            for x, own in zip(group_sums, sums, strict=True):
                own[row].set(fma(offsets, read(x + index * VECTOR_BYTES, VECTOR), own[row]))


def by_panels(matrix: Matrix, tokens: Tokens[Packing], tile: Tile, panel: Value) -> None:
    """For many tokens, a few rows at a time are decoded into the first-level cache."""
    operand, size, spans = tokens.packing.operand, tokens.packing.span_bytes, tokens.packing.spans(tokens.width)
    depth = _pass_depth(spans, SCRATCH_BYTES // _PANEL_ROWS // size)
    for left in loop(0, spans, depth):
        right = minimum(left + depth, spans)
        for top in loop(0, tile.length, _PANEL_ROWS):
            for row in loop(0, _PANEL_ROWS):
                line = matrix.row(tile.first + minimum(top + row, tile.length - 1))
                _decode_row(line, left, right, tokens.packing, panel + row * VECTOR_BYTES)
            for token in loop(0, tokens.count, _PANEL_TOKENS):
                for count in cases(minimum(tokens.count - token, _PANEL_TOKENS), range(1, _PANEL_TOKENS + 1)):
                    inputs = [tokens.row(token + index) + left * size for index in range(count)]
                    results = [tile.line(token + index) + top * 4 for index in range(count)]
                    _multiply_panel(panel, inputs, (right - left) * size, operand, results, adds=left > 0)


def _decode_row(row: Row, left: Value, right: Value, packing: Packing, target: Value) -> None:
    """The panel interleaves its rows vector by vector, so that it is read in address order."""
    operand, vectors = packing.operand, [columns for run in packing.runs for columns in run]
    for index in loop(left, right):
        row.prefetch(index, _PANEL_ROWS, keep=True)
        span, start = row.span(index), target + (index - left) * (len(vectors) * VECTOR_BYTES * _PANEL_ROWS)
        for place, columns in enumerate(vectors):
            write(start + place * VECTOR_BYTES * _PANEL_ROWS, span.weights(columns, operand))


def _multiply_panel(
    panel: Value, inputs: list[Value], depth_bytes: Value, operand: torch.dtype, results: list[Value], adds: Value
) -> None:
    sums = [[Variable(filled(0)) for _ in range(_PANEL_ROWS)] for _ in inputs]
    for offset in loop(0, depth_bytes, VECTOR_BYTES):
        activations = [read(x + offset, VECTOR) for x in inputs]
        for row in range(_PANEL_ROWS):
            weights = read(panel + offset * _PANEL_ROWS + row * VECTOR_BYTES, VECTOR)
            for activation, own in zip(activations, sums, strict=True):
                own[row].set(multiply_add(operand, weights, activation, own[row]))
    for address, own in zip(results, sums, strict=True):
        result = Variable(totals(own))
        with when(adds):
            result.set(result + read(address, result.llvm.type))
        write(address, result)
