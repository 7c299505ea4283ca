"""One tile of x Wᵀ: a few rows of a matrix, as it lies in its file, against some tokens.

Lanes run along the inner axis of both operands, so neither is ever transposed. That axis is walked in spans. A partial
last span is read as the whole span that ends with the row, and the packed tokens hold zeros where the two overlap.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from .language import (
    F32,
    I64,
    Value,
    Variable,
    cases,
    ceil_div,
    item,
    loop,
    minimum,
    read,
    round_up,
    when,
    where,
    write,
)
from .target import CACHE_LINE, LANES, REGISTERS, VECTOR_BYTES
from .vectors import (
    FP8,
    FP8_GAIN,
    VECTOR,
    clear,
    copy,
    filled,
    fma,
    fp8_to_floats,
    fp8_to_pairs,
    load,
    multiply_add,
    prefetch,
    split,
    spread,
    to_pairs,
    totals,
)

SPAN = 128
TILE_TOKENS = 192

# Up to this many tokens, weights are decoded in registers as they stream in. Each token then gets the same bits.
FEW_TOKENS = 8
_STREAMED_ROWS = 2048
_CACHED_INPUT_BYTES = 2**15
_PREFETCH_BYTES = 8192  # in flight over all the streams

# For more tokens, a panel of weights is decoded once into the first-level cache.
_PANEL_ROWS, _PANEL_TOKENS = REGISTERS // 4, 3
_PANEL_BYTES = _PANEL_ROWS * 4096
SCRATCH_BYTES = _PANEL_BYTES + 2 * SPAN * 4
_PANELLED_ROWS = 128


def _stride(rows: Any) -> Any:
    return 4 * rows + CACHE_LINE  # a power of two would crowd a few cache sets


TILE_BYTES = max(FEW_TOKENS * _stride(_STREAMED_ROWS), TILE_TOKENS * _stride(_PANELLED_ROWS))


def tile_shape(tokens: Value) -> tuple[Value, Value]:
    """The most rows that a tile of so many tokens holds, and the bytes from one token's results to the next's."""
    rows = where(tokens > FEW_TOKENS, Value(I64(_PANELLED_ROWS)), _STREAMED_ROWS)
    return rows, _stride(rows)


@dataclass(frozen=True)
class Matrix:
    """A matrix as a kernel sees it. Its blocks are one span wide."""

    dtype: torch.dtype
    data: Value
    scales: Value
    width: Value
    block_height: Value
    head: Value | None = None  # a copy of its start with zeros before it, for a matrix narrower than a span

    def row(self, index: Value) -> tuple[Value, Value]:
        """The addresses of a row, and of its scales."""
        scales = self.scales + index // self.block_height * ceil_div(self.width, SPAN) * 4
        data = self.data if self.head is None else where((index + 1) * self.width < SPAN, self.head, self.data)
        return data + index * self.width * self.dtype.itemsize, scales

    def with_head(self, rows: Value, scratch: Value) -> "Matrix":
        """The span that ends with one of the first rows of a narrow matrix would begin outside it."""
        head = scratch + SPAN * self.dtype.itemsize
        with when(self.width < SPAN):
            clear(scratch, SPAN * self.dtype.itemsize // 4)
            copy(self.dtype, self.data, self.dtype, head, minimum(rows * self.width, SPAN))
        return replace(self, head=head)

    def span(self, column: Value) -> tuple[Value, Value]:
        """Where the span that stands for `column` lies in a row, and in its scales."""
        return minimum(column, self.width - SPAN) * self.dtype.itemsize, column // SPAN * 4


@dataclass(frozen=True)
class Tokens:
    """Rows of packed activations, chosen by an array of indices."""

    dtype: torch.dtype
    data: Value
    stride: Value
    indices: Value
    count: Value

    def row(self, index: Value | int) -> Value:
        return self.data + item(self.indices, index) * self.stride


def multiply_tile(matrix: Matrix, first: Value, rows: Value, tokens: Tokens, tile: Value, scratch: Value) -> None:
    """tile[token, row] = Σ token × matrix[first + row], in FP32."""
    matrix = matrix.with_head(first + rows, scratch + _PANEL_BYTES)
    for count in cases(tokens.count, range(1, FEW_TOKENS + 1)):
        _stream(matrix, first, rows, tokens, count, tile, scratch)
    with when(tokens.count > FEW_TOKENS):
        _by_panels(matrix, first, rows, tokens, tile, scratch)


def _stream(matrix: Matrix, first: Value, rows: Value, tokens: Tokens, count: int, tile: Value, carried: Value) -> None:
    """A core draws more from memory on several streams than on one, so the rows that go together lie far apart.

    Long rows go in passes over a band of them, which keeps the tokens' part of each pass in the first-level cache.
    """
    streams, width = 4 if count == 1 else 2, matrix.width
    inputs, apart = [tokens.row(token) for token in range(count)], ceil_div(rows, streams)
    depth = _pass_depth(width, _CACHED_INPUT_BYTES // count // tokens.dtype.itemsize) if count > 2 else width
    ahead = where(depth < width, 2 * matrix.dtype.itemsize * width, _PREFETCH_BYTES // streams)
    gain = FP8_GAIN if matrix.dtype == FP8 and not _looks_up(matrix.dtype, tokens.dtype) else 1.0
    state_bytes = count * streams * VECTOR_BYTES
    band = _PANEL_BYTES // state_bytes
    for band_top in loop(0, apart, band):
        for left in loop(0, width, depth):
            for top in loop(band_top, minimum(band_top + band, apart)):
                chosen = [minimum(top + stream * apart, rows - 1) for stream in range(streams)]
                slots = [carried + (top - band_top) * state_bytes + at for at in range(0, state_bytes, VECTOR_BYTES)]
                flat = [Variable(where(left > 0, read(slot, VECTOR), 0.0)) for slot in slots]
                sums = [flat[token * streams :][:streams] for token in range(count)]
                lines = [matrix.row(first + row) for row in chosen]
                for column in loop(left, minimum(left + depth, width), SPAN):
                    _add_spans(matrix, lines, column, ahead, tokens.dtype, inputs, sums)
                with when(left + depth < width):
                    for slot, running in zip(slots, flat, strict=True):
                        write(slot, running)
                with when(left + depth >= width):
                    for token, results in enumerate([totals(own) * gain for own in sums]):
                        for stream, row in enumerate(chosen):
                            write(tile + token * _stride(_STREAMED_ROWS) + row * 4, results.lane(stream))


def _pass_depth(width: Value, most: int) -> Value:
    """Whole spans, in passes of about equal length."""
    return round_up(ceil_div(width, ceil_div(width, most // SPAN * SPAN)), SPAN)


def _add_spans(
    matrix: Matrix, lines: list[tuple[Value, Value]], column: Value, ahead: Value, operand: torch.dtype,
    inputs: list[Value], sums: list[list[Variable]],
) -> None:  # fmt: skip
    together = 2 if 1 < len(inputs) <= REGISTERS // 4 else 1  # rows that share each load of x
    offset, scale_offset = matrix.span(column)
    activations = [x + column * operand.itemsize for x in inputs]
    for some in (slice(line, line + together) for line in range(0, len(lines), together)):
        spans = [(data + offset, scales + scale_offset) for data, scales in lines[some]]
        for data, _ in spans:
            for cache_line in range(0, SPAN * matrix.dtype.itemsize, CACHE_LINE):
                prefetch(data + ahead + cache_line, keep=False)
        _add_span(matrix.dtype, spans, operand, activations, [own[some] for own in sums])


def _add_span(
    dtype: torch.dtype,
    spans: list[tuple[Value, Value]],
    operand: torch.dtype,
    inputs: list[Value],
    sums: list[list[Variable]],
) -> None:
    """A span is summed apart and then scaled, which also keeps its additions from waiting on earlier spans'."""
    decode: Callable[[Value], list[Value]]
    if _looks_up(dtype, operand):
        decode, width = fp8_to_pairs, 64
    elif dtype == FP8 and LANES == 8:
        decode, width = fp8_to_floats, 32
    else:
        decode, width = partial(_decode, dtype, operand=operand), 2 * LANES
    step = SPAN if operand == torch.bfloat16 else width  # as many weights as registers hold beside the sums
    parts = [[filled(0) for _ in spans] for _ in inputs]
    for start in range(0, SPAN, step):
        offsets = [element * dtype.itemsize for element in range(start, start + step, width)]
        decoded = [[vector for offset in offsets for vector in decode(data + offset)] for data, _ in spans]
        for token, x in enumerate(inputs):
            for row, vectors in enumerate(decoded):
                for index, vector in enumerate(vectors):
                    activation = read(x + start * operand.itemsize + index * VECTOR_BYTES, VECTOR)
                    parts[token][row] = multiply_add(operand, vector, activation, parts[token][row])
                if start + step == SPAN:
                    scale = spread(read(spans[row][1], F32)) if dtype == FP8 else filled(1)
                    sums[token][row].set(fma(parts[token][row], scale, sums[token][row]))


def _looks_up(dtype: torch.dtype, operand: torch.dtype) -> bool:
    return dtype == FP8 and operand == torch.bfloat16


def _decode(dtype: torch.dtype, address: Value, operand: torch.dtype, scale: Value | None = None) -> list[Value]:
    """2 × LANES weights as vectors of `operand`."""
    if dtype == operand == torch.bfloat16:
        return [read(address, VECTOR)]
    vectors = split(load(dtype, address, lanes=2 * LANES))
    if scale is not None:
        vectors = [vector * scale for vector in vectors]
    return [to_pairs(vectors[0], vectors[1])] if operand == torch.bfloat16 else vectors


def _by_panels(matrix: Matrix, first: Value, rows: Value, tokens: Tokens, tile: Value, panel: Value) -> None:
    size = tokens.dtype.itemsize
    padded = round_up(matrix.width, SPAN)
    depth = _pass_depth(padded, _PANEL_BYTES // _PANEL_ROWS // size)
    for left in loop(0, padded, depth):
        right = minimum(left + depth, padded)
        for top in loop(0, rows, _PANEL_ROWS):
            for row in loop(0, _PANEL_ROWS):
                line = matrix.row(first + minimum(top + row, rows - 1))
                _decode_row(matrix, line, left, right, tokens.dtype, panel + row * VECTOR_BYTES)
            for token in loop(0, tokens.count, _PANEL_TOKENS):
                for count in cases(minimum(tokens.count - token, _PANEL_TOKENS), range(1, _PANEL_TOKENS + 1)):
                    inputs = [tokens.row(token + index) + left * size for index in range(count)]
                    corner = tile + token * _stride(_PANELLED_ROWS) + top * 4
                    _multiply_panel(panel, inputs, (right - left) * size, tokens.dtype, corner, adds=left > 0)


def _decode_row(
    matrix: Matrix, line: tuple[Value, Value], left: Value, right: Value, operand: torch.dtype, target: Value
) -> None:
    """The panel interleaves its rows vector by vector, so that it is read in address order."""
    size = matrix.dtype.itemsize
    for column in loop(left, right, SPAN):
        offset, scale_offset = matrix.span(column)
        data = line[0] + offset
        scale = read(line[1] + scale_offset, F32) * FP8_GAIN if matrix.dtype == FP8 else None
        for cache_line in range(0, SPAN * size, CACHE_LINE):
            prefetch(data + matrix.width * (_PANEL_ROWS * size) + cache_line, keep=True)
        vectors = [
            vector
            for element in range(0, SPAN, 2 * LANES)
            for vector in _decode(matrix.dtype, data + element * size, operand, scale)
        ]
        for index, vector in enumerate(vectors):
            write(target + ((column - left) * operand.itemsize + index * VECTOR_BYTES) * _PANEL_ROWS, vector)


def _multiply_panel(
    panel: Value, inputs: list[Value], depth_bytes: Value, operand: torch.dtype, corner: Value, adds: Value
) -> None:
    sums = [[Variable(filled(0)) for _ in range(_PANEL_ROWS)] for _ in inputs]
    for offset in loop(0, depth_bytes, VECTOR_BYTES):
        activations = [read(x + offset, VECTOR) for x in inputs]
        for row in range(_PANEL_ROWS):
            weights = read(panel + offset * _PANEL_ROWS + row * VECTOR_BYTES, VECTOR)
            for activation, own in zip(activations, sums, strict=True):
                own[row].set(multiply_add(operand, weights, activation, own[row]))
    for token, own in enumerate(sums):
        address, result = corner + token * _stride(_PANELLED_ROWS), Variable(totals(own))
        with when(adds):
            result.set(result + read(address, result.llvm.type))
        write(address, result)
