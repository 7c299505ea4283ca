"""Sums across the rows of a stored matrix: tile[token, column] = Σ token[row] × matrix[row, column], in FP32.

That is an input's gradient, a query's way into the latent space, or the product of a matrix that is stored transposed.
Lanes run along the outputs, and a tile begins with a span.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from operator import add

import torch

from .decoder import BAND_ROWS, Columns
from .language import F32, Value, cases, ceil_div, loop, minimum, read, round_up, shuffle, write
from .packing import Packing, Tokens
from .rows import Matrix, Row
from .spans import Span
from .target import CACHE_LINE, LANES, REGISTERS, VECTOR_BYTES
from .tiles import OUTPUTS_ACROSS, TILE_TOKENS, Tile
from .vectors import VECTOR, clear, copy, fma, load_scalar, outer_tile, spread, to_pairs

_ROWS_AT_ONCE = 4
_STREAM_ROWS_AHEAD, _PANEL_ROWS_AHEAD = 8, 16  # of prefetching

_DEPTH = 128  # rows that are decoded at a time
_HEIGHT, _VECTORS = 6, REGISTERS // 8  # the register tile
STRIP = _VECTORS * LANES
_LEFT_STRIDE = _DEPTH * 4 + CACHE_LINE
_LEFT_BYTES = TILE_TOKENS * _LEFT_STRIDE
SCRATCH_BYTES = _LEFT_BYTES + _DEPTH * OUTPUTS_ACROSS * 4

# Writes a token's factors for so many rows, from some row, to an address.
StageFactors = Callable[[Value, Value, Value, Value], None]


def stream(matrix: Matrix, tokens: Tokens[Packing], count: int, tile: Tile, _: Value) -> None:
    """For a few tokens, weights are decoded in registers as they stream in. Each token gets the same bits."""
    decoder, operand, depth = matrix.decoder, tokens.packing.operand, tokens.width
    inputs, height = [tokens.row(token) for token in range(count)], BAND_ROWS if decoder.group == 1 else _ROWS_AT_ONCE
    for token in loop(0, count):
        clear(tile.line(token), round_up(tile.length, decoder.span))
    for block in loop(0, ceil_div(depth, height)):
        steps = [block * height + step for step in range(height)]
        factors = [[spread(load_scalar(operand, x + step * operand.itemsize)) for step in steps] for x in inputs]
        if decoder.group > 1:  # steps beyond the last meet the packing's zeros
            _add_rows([matrix.row(minimum(step, depth - 1)) for step in steps], factors, tile)
            continue
        rows = [matrix.row(step) for step in steps]
        if "named" not in decoder.sharing:
            _add_band(rows, factors, tile)
            continue
        for is_band in cases(rows[0].shares_scales(rows[1:]), (True, False)):
            (_add_band if is_band else _add_rows)(rows, factors, tile)


def _add_rows(rows: list[Row], factors: list[list[Value]], tile: Tile) -> None:
    decoder = rows[0].matrix.decoder
    scales_factors = decoder.group == decoder.span and not decoder.has_offsets  # once a span, and not once a vector
    for spans, columns, cells in _vectors(rows, tile, len(factors)):
        values = [span.bare(columns) if scales_factors else span.values(columns) for span in spans]
        scales = [span.scales(columns, torch.float32) if scales_factors else None for span in spans]
        for cell, own in zip(cells, factors, strict=True):
            scaled = [factor if scale is None else factor * scale for factor, scale in zip(own, scales, strict=True)]
            write(cell, _weighted_sum(values, scaled, read(cell, VECTOR)))


def _add_band(rows: list[Row], factors: list[list[Value]], tile: Tile) -> None:
    """Rows with the same scales and zeros are summed bare, and corrected once."""
    decoder, totals = rows[0].matrix.decoder, [reduce(add, own) * -1.0 for own in factors]
    for spans, columns, cells in _vectors(rows, tile, len(factors)):
        # Lanes take turns between the words that hold their codes, so that a load can broadcast these.
        mixed = tuple(sorted(columns, key=lambda column: column % 8)) if decoder.nibbles else columns
        levels, (scale, zero, _) = [span.bare(mixed) for span in spans], spans[0].factors(columns)
        assert scale is not None and zero is not None
        for cell, own, total in zip(cells, factors, totals, strict=True):
            summed = _weighted_sum(levels[1:], own[1:], levels[0] * own[0])
            summed = fma(zero, total, shuffle(summed, summed, map(mixed.index, columns)))
            write(cell, fma(summed, scale, read(cell, VECTOR)))


def _vectors(rows: list[Row], tile: Tile, tokens: int) -> Iterator[tuple[list[Span], Columns, list[Value]]]:
    """For each vector of a tile's outputs: the rows' spans, its columns in them, and where each token's sums are."""
    decoder = rows[0].matrix.decoder
    for index, spans in _spans(rows, tile, _STREAM_ROWS_AHEAD, keep=False):
        for columns in decoder.in_order():
            yield (
                spans,
                columns,
                [tile.line(token) + (index * decoder.span + columns[0]) * 4 for token in range(tokens)],
            )


def _spans(rows: list[Row], tile: Tile, rows_ahead: int, keep: bool) -> Iterator[tuple[Value, list[Span]]]:
    decoder = rows[0].matrix.decoder
    length, share_a_line = decoder.span, 8 if decoder.coding.code.kind == "down_rows" else 1
    for index in loop(0, ceil_div(tile.length, length)):
        place = tile.first // length + index
        for row in rows[::share_a_line]:
            row.prefetch(place, rows_ahead, keep)
        yield index, [row.span(place) for row in rows]


def _weighted_sum(vectors: list[Value], factors: list[Value], start: Value) -> Value:
    for vector, factor in zip(vectors, factors, strict=True):
        start = fma(vector, factor, start)
    return start


def by_panels(matrix: Matrix, tokens: Tokens[Packing], tile: Tile, scratch: Value) -> None:
    operand = tokens.packing.operand

    def stage(token: Value, top: Value, steps: Value, target: Value) -> None:
        copy(operand, tokens.row(token) + top * operand.itemsize, operand, target, steps)

    combine_rows(matrix, tokens.width, stage, tokens.count, operand, tile, scratch)


def combine_rows(
    matrix: Matrix, depth: Value, stage: StageFactors, tokens: Value, operand: torch.dtype, tile: Tile, scratch: Value
) -> None:
    """For many tokens, a panel of rows is decoded once, and meets them as outer products."""
    factors, panel, padded_tokens = scratch, scratch + _LEFT_BYTES, round_up(tokens, _HEIGHT)
    for token in loop(0, padded_tokens):
        clear(tile.line(token), round_up(tile.length, STRIP))
    for top in loop(0, depth, _DEPTH):
        steps = minimum(depth - top, _DEPTH)
        words = ceil_div(steps * operand.itemsize, 4)
        for token in loop(0, padded_tokens):
            target = factors + token * _LEFT_STRIDE
            write(target + (words - 1) * 4, Value(F32(0)))  # an odd count leaves half a pair
            stage(minimum(token, tokens - 1), top, steps, target)
        _decode_panel(matrix, top, steps, tile, operand, panel)
        for column in loop(0, tile.length, STRIP):
            for token in loop(0, tokens, _HEIGHT):
                own, strip = factors + token * _LEFT_STRIDE, panel + column * (_DEPTH * 4)
                terms = words, own, (_LEFT_STRIDE, 4), strip, STRIP * 4
                outer_tile(operand, tile.line(token) + column * 4, tile.stride, (_HEIGHT, _VECTORS), True, *terms)


def _decode_panel(matrix: Matrix, top: Value, steps: Value, tile: Tile, operand: torch.dtype, panel: Value) -> None:
    """Strip after strip, each with one line of words for every step, or for every two steps as BF16 pairs."""
    decoder, per_word = matrix.decoder, 4 // operand.itemsize
    for word in loop(0, ceil_div(steps, per_word)):
        rows = [matrix.row(top + minimum(word * per_word + side, steps - 1)) for side in range(per_word)]
        for index, spans in _spans(rows, tile, _PANEL_ROWS_AHEAD, keep=True):
            start = panel + (index * decoder.span * _DEPTH + word * STRIP) * 4
            for number, columns in enumerate(decoder.in_order()):
                vectors = [span.values(columns) for span in spans]
                target = start + number // _VECTORS * (_DEPTH * STRIP * 4) + number % _VECTORS * VECTOR_BYTES
                write(target, vectors[0] if per_word == 1 else to_pairs(vectors[0], vectors[1], interleave=True))
