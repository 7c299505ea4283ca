"""Attention with a running softmax, for both forms: no score matrix is ever held.

A row is one head of one query. Lanes run over rows, so the softmax needs no work across lanes, and both products are
sums of a broadcast number times a vector. Rows that share their keys form a group: one head of many queries when keys
are expanded, and all heads of each query over the latent.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..operands import KeyMask
from .language import (
    F32,
    I8,
    I32,
    I64,
    Real,
    Value,
    Variable,
    cases,
    ceil_div,
    item,
    loop,
    maximum,
    minimum,
    read,
    round_up,
    when,
    where,
    write,
)
from .launch import Kernel
from .target import CACHE_LINE, LANES, REGISTERS, VECTOR_BYTES, operand_dtype
from .vectors import (
    LOG2_E,
    VECTOR,
    clear,
    copy,
    exp2,
    gather,
    load,
    load_bits,
    load_scalar,
    outer_sums,
    outer_tile,
    prefetch,
    store,
    strips,
    to_pairs,
)

_VECTORS = 3
TILE_ROWS = _VECTORS * LANES
LINE = _VECTORS * VECTOR_BYTES  # one number for each row of a tile
TILE_KEYS = 128
PADDING = 16  # keys and value widths are rounded up to this, a multiple of every register tile's height
_STATE_BYTES = 2**19  # a task's queries and sums stay in the second-level cache
NO_SCORE = -1e30  # finite, so that a row that has seen nothing yet makes no NaN


class Shape(NamedTuple):
    """What a kernel is compiled for, and where each thing lies in its scratch memory."""

    dtype: torch.dtype
    plain: int  # a key is this many elements of its own, then the shared rotary ones
    rotary: int
    value: int
    value_offset: int  # where a value starts, from the start of its key

    @property
    def operand(self) -> torch.dtype:
        return operand_dtype(self.dtype) if self.plain % 2 == 0 else torch.float32

    @property
    def per_word(self) -> int:
        return 4 // self.operand.itemsize

    @property
    def key_words(self) -> int:
        return (self.plain + self.rotary) // self.per_word

    @property
    def key_stride(self) -> int:
        return round_up(self.key_words * 4, CACHE_LINE) | CACHE_LINE  # an odd number of lines spreads over cache sets

    @property
    def value_stride(self) -> int:
        return round_up(self.value, PADDING) * 4 | CACHE_LINE

    @property
    def state_bytes(self) -> int:
        return (_State.HEADER_LINES + self.key_words + round_up(self.value, PADDING)) * LINE

    @property
    def shared_bytes(self) -> int:
        return TILE_KEYS * (4 + LINE + self.key_stride + self.value_stride)


class _Shared:
    """A tile of keys in scratch memory, and the scores of one tile of rows against it."""

    def __init__(self, scratch: Value, shape: Shape) -> None:
        self.positions = scratch  # as floats; -1 for a key that nobody sees
        self.scores = self.positions + TILE_KEYS * 4
        self.keys = self.scores + TILE_KEYS * LINE
        self.values = self.keys + TILE_KEYS * shape.key_stride


class _State:
    """A tile of rows in scratch memory: lines of one number a row."""

    HEADER_LINES = 5

    def __init__(self, scratch: Value, shape: Shape, tile: Value) -> None:
        base = scratch + shape.shared_bytes + tile * shape.state_bytes
        self.reach, self.starts, self.ends, self.largest, self.weight = (base + n * LINE for n in range(5))
        self.queries = base + self.HEADER_LINES * LINE
        self.sums = self.queries + shape.key_words * LINE


def attend(
    query: int, out: int, sizes: tuple[int, int, int], keys: Tensor, rope_keys: Tensor, shape: Shape,
    mask: KeyMask, scale: float, statistics: int = 0,
) -> None:  # fmt: skip
    """`query` and `out` are contiguous, with (B, Q, H) rows. `keys` is (B, S, width) or (B, S, H, width).

    `statistics` receives each row's largest score and total weight, for the gradient.
    """
    (batch, queries, heads), strides = sizes, keys.stride()
    groups, per_group = (heads, strides[2]) if len(strides) == 4 else (1, 0)
    rows, strands, (most_tiles, scratch_bytes) = queries * heads // groups, batch * groups, _scratch(shape)
    tiles = max(1, min(most_tiles, ceil_div(rows, TILE_ROWS) * strands // (4 * torch.get_num_threads())))
    _attend(
        strands * ceil_div(rows, tiles * TILE_ROWS), scratch_bytes, query, out, queries, heads, groups,
        tiles * TILE_ROWS, count_keys(keys, mask), keys.data_ptr(), *strides[:2], per_group, rope_keys.data_ptr(),
        *rope_keys.stride()[:2], *mask_arguments(mask), statistics, scale * LOG2_E, shape=shape,
    )  # fmt: skip


def count_keys(keys: Tensor, mask: KeyMask) -> int:
    return keys.shape[1] if mask.valid is None else min(keys.shape[1], mask.valid.shape[1])


def mask_arguments(mask: KeyMask) -> tuple[int, int, int, int]:
    """The addresses of start, end and valid, or 0, and the length of a row of the last."""
    valid = (0, 0) if mask.valid is None else (mask.valid.data_ptr(), mask.valid.shape[1])
    return 0 if mask.start is None else mask.start.data_ptr(), mask.end.data_ptr(), *valid


@cache
def _scratch(shape: Shape) -> tuple[int, int]:
    tiles = max(1, _STATE_BYTES // shape.state_bytes)
    return tiles, round_up(shape.shared_bytes + tiles * shape.state_bytes, CACHE_LINE)


@Kernel
def _attend(
    task: Value, scratch: Value, query: Value, out: Value, queries: Value, heads: Value, groups: Value,
    task_rows: Value, key_count: Value,
    keys: Value, keys_per_sequence: Value, keys_per_key: Value, keys_per_group: Value,
    rope_keys: Value, rope_per_sequence: Value, rope_per_key: Value,
    starts: Value, ends: Value, valid: Value, valid_stride: Value, statistics: Value, scale: Real, *, shape: Shape,
) -> None:  # fmt: skip
    size, sharing = shape.dtype.itemsize, heads // groups
    blocks = ceil_div(queries * sharing, task_rows)
    top = (blocks - 1 - task % blocks) * task_rows  # the last queries see the most keys, so they go first
    rows = minimum(queries * sharing - top, task_rows)
    group, sequence = task // blocks % groups, task // blocks // groups
    tiles, shared = ceil_div(rows, TILE_ROWS), _Shared(scratch, shape)

    def locate(row: Value) -> tuple[Value, Value]:
        token = sequence * queries + (top + row) // sharing
        return token, token * heads + group * sharing + (top + row) % sharing

    first, stop = Variable(key_count), Variable(0)
    for tile in loop(0, tiles):
        state, lowest, highest = _State(scratch, shape, tile), Variable(key_count), Variable(0)
        lanes = minimum(rows - tile * TILE_ROWS, TILE_ROWS)
        clear(state.reach, _State.HEADER_LINES * TILE_ROWS)
        for lane in loop(0, lanes):
            token, _ = locate(tile * TILE_ROWS + lane)
            start, end = Variable(0), minimum(item(ends, token), key_count)
            with when(starts > 0):
                start.set(maximum(item(starts, token), 0))
            write(state.starts + lane * 4, start.cast("sitofp", F32))
            write(state.ends + lane * 4, end.cast("sitofp", F32))
            write(state.largest + lane * 4, Value(F32(NO_SCORE)))
            lowest.set(minimum(lowest, start))
            highest.set(maximum(highest, where(start < end, end, 0)))
        write(state.reach, lowest)
        write(state.reach + 8, highest)
        first.set(minimum(first, lowest))
        stop.set(maximum(stop, highest))
        with when(highest > 0):
            clear(state.queries, (shape.state_bytes - _State.HEADER_LINES * LINE) // 4)
            for lane in loop(0, lanes):
                _, row = locate(tile * TILE_ROWS + lane)
                _load_query(shape, state, lane, query + row * ((shape.plain + shape.rotary) * size))

    for left in loop(first // TILE_KEYS * TILE_KEYS, stop, TILE_KEYS):
        count = minimum(stop - left, TILE_KEYS)
        own_keys = keys + (sequence * keys_per_sequence + group * keys_per_group + left * keys_per_key) * size
        own_rope = rope_keys + (sequence * rope_per_sequence + left * rope_per_key) * size
        own_valid = where(valid > 0, valid + sequence * valid_stride, 0)
        with when(mark_positions(shared.positions, left, count, own_valid)):
            _stage(shape, shared, own_keys, keys_per_key * size, own_rope, rope_per_key * size, count)
            for tile in loop(0, tiles):
                state = _State(scratch, shape, tile)
                seen = minimum(item(state.reach, 1) - left, count)
                with when((seen > 0) & (item(state.reach, 0) < left + count)):
                    used = minimum(ceil_div(rows - tile * TILE_ROWS, LANES), _VECTORS)
                    for vectors in cases(used, range(1, _VECTORS + 1)):
                        _update(shape, shared, state, vectors, round_up(seen, PADDING), scale)

    for own in loop(0, rows):
        state, lane, (_, row) = _State(scratch, shape, own // TILE_ROWS), own % TILE_ROWS, locate(own)
        _end_row(shape, state, lane, out + row * (shape.value * size))
        with when(statistics > 0):
            write(statistics + row * 8, read(state.largest + lane * 4, F32))
            write(statistics + row * 8 + 4, read(state.weight + lane * 4, F32))


def _load_query(shape: Shape, state: _State, lane: Value, query: Value) -> None:
    word_dtype = shape.dtype if shape.per_word == 1 else torch.float32  # a pair is moved as it is
    for word in loop(0, shape.key_words):
        write(state.queries + word * LINE + lane * 4, load_scalar(word_dtype, query + word * word_dtype.itemsize))


def _end_row(shape: Shape, state: _State, lane: Value, target: Value) -> None:
    dtype, weight = shape.dtype, read(state.weight + lane * 4, F32)
    factor = 1 / weight
    for offset, count in strips(shape.value):
        sums = gather(state.sums + offset * LINE + lane * 4, LINE)
        store(dtype, target + offset * dtype.itemsize, where(weight.equals(0.0), 0.0, sums * factor), count)


def mark_positions(positions: Value, left: Value, count: Value, valid: Value) -> Value:
    """Returns whether any key of the tile is valid."""
    seen = Variable(0)
    for key in loop(0, round_up(count, PADDING)):
        is_valid = Variable(key < count)
        with when(is_valid & (valid > 0)):
            is_valid.set(read(valid + left + key, I8) > 0)
        write(positions + key * 4, where(is_valid, left + key, -1).cast("sitofp", F32))
        seen.set(seen + is_valid.cast("zext", I64))
    return seen > 0


def sees(starts: Value, ends: Value, position: Value) -> Value:
    """For a vector of rows, whether each sees the key."""
    key = read(position, F32)
    return (read(starts, VECTOR) <= key) & (read(ends, VECTOR) > key)


def _stage(
    shape: Shape, shared: _Shared, keys: Value, stride: Value, rope_keys: Value, rope_stride: Value, count: Value
) -> None:
    """Copy a tile of keys and values in as operands. Rows of padding repeat the last key."""
    dtype, operand, size = shape.dtype, shape.operand, shape.dtype.itemsize
    for word in loop(0, round_up(count, PADDING) // shape.per_word):
        values = []
        for key in (word * shape.per_word + side for side in range(shape.per_word)):
            real, target = minimum(key, count - 1), shared.keys + key * shape.key_stride
            source = keys + real * stride
            for line in range(0, (shape.value_offset + shape.value) * size, CACHE_LINE):
                prefetch(source + PADDING * stride + line, keep=True)
            copy(dtype, source, operand, target, shape.plain)
            copy(dtype, rope_keys + real * rope_stride, operand, target + shape.plain * operand.itemsize, shape.rotary)
            values.append(source + shape.value_offset * size)
        for offset, lanes in strips(shape.value):
            target, sources = (
                shared.values + word * shape.value_stride + offset * 4,
                [v + offset * size for v in values],
            )
            if shape.per_word == 1:
                write(target, load(dtype, sources[0], lanes))
            else:
                low, high = (load_bits(dtype, source, lanes).cast("zext", I32) for source in sources)
                write(target, low | (high << 16))


def _update(shape: Shape, shared: _Shared, state: _State, vectors: int, keys: Value, scale: Value) -> None:
    """Fold a tile of keys into a tile of rows."""
    columns = [index * VECTOR_BYTES for index in range(vectors)]
    height = REGISTERS // (2 if vectors == 1 else 4)
    before = [read(state.largest + column, VECTOR) for column in columns]
    largest = [Variable(value) for value in before]

    for top in loop(0, keys, height):
        terms = shape.key_words, shared.keys + top * shape.key_stride, (shape.key_stride, 4), state.queries, LINE
        outer_tile(shape.operand, shared.scores + top * LINE, LINE, (height, vectors), False, *terms)
    for key in loop(0, keys):
        for column, most in zip(columns, largest, strict=True):
            at = shared.scores + key * LINE + column
            is_seen = sees(state.starts + column, state.ends + column, shared.positions + key * 4)
            masked = where(is_seen, read(at, VECTOR) * scale, -torch.inf)
            write(at, masked)
            most.set(maximum(most, masked))

    fading = [exp2(old - new) for old, new in zip(before, largest, strict=True)]
    weights = [
        Variable(read(state.weight + column, VECTOR) * fade) for column, fade in zip(columns, fading, strict=True)
    ]
    for word in loop(0, keys // shape.per_word):
        for column, most, weight in zip(columns, largest, weights, strict=True):
            lines = [shared.scores + (word * shape.per_word + side) * LINE + column for side in range(shape.per_word)]
            shares = [exp2(read(line, VECTOR) - most) for line in lines]
            weight.set(weight + sum(shares[1:], shares[0]))
            packed = shares[0] if shape.per_word == 1 else to_pairs(shares[0], shares[1], interleave=True)
            write(shared.scores + word * LINE + column, packed)
    for column, most, weight in zip(columns, largest, weights, strict=True):
        write(state.largest + column, most)
        write(state.weight + column, weight)

    for top in loop(0, shape.value, height):
        lines = [state.sums + (top + row) * LINE for row in range(height)]
        sums = [
            [Variable(read(line + c, VECTOR) * fade) for c, fade in zip(columns, fading, strict=True)] for line in lines
        ]
        own = shared.values + top * 4
        outer_sums(shape.operand, sums, keys // shape.per_word, own, (4, shape.value_stride), shared.scores, LINE)
        for line, results in zip(lines, sums, strict=True):
            for column, result in zip(columns, results, strict=True):
                write(line + column, result)
