"""Absorbed attention for few queries. Lanes run along the latent, so it is read where it lies and no head is padding.

Few queries cannot keep the threads busy, so their keys are cut into segments. The cuts depend on nothing, which gives a
query the same bits in any company: so many segments of the first length, then as many of twice that, and so on.
"""

import bisect
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from ..operands import KeyMask
from .flash import NO_SCORE, Shape, count_keys, mark_positions, mask_arguments
from .language import (
    F32,
    Real,
    Value,
    Variable,
    ceil_div,
    item,
    loop,
    maximum,
    minimum,
    read,
    round_up,
    shuffle,
    when,
    where,
    write,
)
from .launch import Kernel, reserve
from .target import CACHE_LINE, LANES, REGISTERS, VECTOR_BYTES
from .vectors import (
    LOG2_E,
    VECTOR,
    clear,
    copy,
    exp2,
    filled,
    fma,
    load,
    load_bits,
    multiply_add,
    prefetch,
    split,
    spread,
    store,
    strips,
    to_pairs,
    total,
    totals,
)

MOST_ROWS = 1024  # heads of all queries
_SEGMENT_KEYS, _SEGMENTS_PER_LENGTH = 256, 16
_TASKS_PER_THREAD = 8
_TILE_KEYS = 64
_SCORED_HEADS, _SCORED_KEYS = 4, REGISTERS // 8  # the register tile of the scores
_MOST_MIXED_HEADS = REGISTERS // 2 - 3  # that of the values has two vectors for each
_MOST_HEADS = 32  # at a time: their queries stay in the first-level cache
_SCORE_LINE = _TILE_KEYS * 4 + CACHE_LINE  # a head's scores, and then how much its earlier sums fade
_LARGEST, _WEIGHT, _SUMS = 0, 4, CACHE_LINE  # what a segment leaves for each head


def attend(
    query: int, out: int, sizes: tuple[int, int, int], latents: Tensor, rope_keys: Tensor, shape: Shape,
    mask: KeyMask, scale: float,
) -> None:  # fmt: skip
    """`query` and `out` are contiguous, with (B, Q, H) rows."""
    (batch, queries, heads), key_count = sizes, count_keys(latents, mask)
    tokens, ranges = batch * queries, mask_arguments(mask)
    segments = bisect.bisect_left(range(key_count), key_count, key=_segment_start)
    partial = reserve("segments", tokens * heads * segments * _partial_bytes(shape.value))
    shares = ceil_div(_TASKS_PER_THREAD * torch.get_num_threads(), tokens)
    # The tallest register tile that wastes the fewest heads.
    height = min(range(_MOST_MIXED_HEADS, _MOST_MIXED_HEADS // 2, -1), key=lambda height: round_up(heads, height))
    _attend(
        tokens * shares, (1 + _MOST_HEADS) * (_SCORE_LINE + _query_bytes(shape)), query, partial, tokens, queries,
        heads, shares, key_count, segments, latents.data_ptr(), *latents.stride()[:2], rope_keys.data_ptr(),
        *rope_keys.stride()[:2], *ranges, scale * LOG2_E, shape=shape, height=height,
    )  # fmt: skip
    _merge(
        tokens * heads, 0, partial, out, heads, key_count, segments, *ranges[:2], dtype=shape.dtype, width=shape.value
    )


def _segment_start(index: Any) -> Any:
    doublings, place = index // _SEGMENTS_PER_LENGTH, index % _SEGMENTS_PER_LENGTH
    return (((place + _SEGMENTS_PER_LENGTH) << doublings) - _SEGMENTS_PER_LENGTH) * _SEGMENT_KEYS


def _partial_bytes(width: int) -> int:
    return _SUMS + round_up(width, 2 * LANES) * 4


def _query_bytes(shape: Shape) -> int:
    """Each of its two parts is filled up to whole vectors."""
    return sum(round_up(width * shape.operand.itemsize, CACHE_LINE) for width in (shape.plain, shape.rotary))


def _reach(token: Value, starts: Value, ends: Value, key_count: Value, segments: Value) -> tuple[Value, ...]:
    """A query's range of keys, and that of their segments. A replay learns them only here."""
    start, end, first, stop = Variable(0), minimum(item(ends, token), key_count), Variable(0), Variable(0)
    with when(starts > 0):
        start.set(maximum(item(starts, token), 0))
    for segment in loop(0, where(start < end, segments, 0)):
        first.set(where(_segment_start(segment) <= start, segment, first))
        stop.set(where(_segment_start(segment) < end, segment + 1, stop))
    return start, end, first, stop


@dataclass(frozen=True)
class _Keys:
    """A tile of them. Those from `count` on repeat the last."""

    latents: Value
    latent_stride: Value
    rope_keys: Value
    rope_stride: Value
    count: Value
    ahead: Value  # how many keys on to prefetch

    def parts(self, key: Value) -> tuple[Value, Value]:
        key = minimum(key, self.count - 1)
        return self.latents + key * self.latent_stride, self.rope_keys + key * self.rope_stride


@dataclass(frozen=True)
class _Heads:
    """Some of one query's. Those from `count` on repeat the last."""

    queries: Value
    scores: Value
    results: Value
    result_stride: Value
    count: Value

    def score_line(self, head: Value) -> Value:
        return self.scores + minimum(head, self.count - 1) * _SCORE_LINE

    def result(self, head: Value) -> Value:
        return self.results + minimum(head, self.count - 1) * self.result_stride


@Kernel
def _attend(
    task: Value, scratch: Value, query: Value, partial: Value, tokens: Value, queries: Value, heads: Value,
    shares: Value, key_count: Value, segments: Value, latents: Value, latents_per_sequence: Value,
    latents_per_key: Value, rope_keys: Value, rope_per_sequence: Value, rope_per_key: Value, starts: Value, ends: Value,
    valid: Value, valid_stride: Value, scale: Real, *, shape: Shape, height: int,
) -> None:  # fmt: skip
    size, token, share = shape.dtype.itemsize, task % tokens, shares - 1 - task // tokens  # long segments go first
    sequence, (start, end, first, stop) = token // queries, _reach(token, starts, ends, key_count, segments)
    own_valid = where(valid > 0, valid + sequence * valid_stride, 0)
    # With fewer segments than tasks, the heads are shared out too.
    chunk = round_up(ceil_div(heads, ceil_div(shares, maximum(stop - first, 1))), height)
    chunk = minimum(chunk, _MOST_HEADS // height * height)
    chunks, stride = ceil_div(heads, chunk), _partial_bytes(shape.value)
    units, positions, scores = (stop - first) * chunks, scratch, scratch + _SCORE_LINE
    for unit in loop(share * units // shares, (share + 1) * units // shares):
        segment, top = first + unit // chunks, unit % chunks * chunk
        row, count = token * heads + top, minimum(heads - top, chunk)
        results = partial + (row * segments + segment) * stride
        some = _Heads(scores + _MOST_HEADS * _SCORE_LINE, scores, results, segments * stride, count)
        _begin(shape, some, query + row * ((shape.plain + shape.rotary) * size))
        right = minimum(_segment_start(segment + 1), end)
        for left in loop(maximum(_segment_start(segment), start // _TILE_KEYS * _TILE_KEYS), right, _TILE_KEYS):
            goes_on = (left + _TILE_KEYS < right) | (unit + 1 < (share + 1) * units // shares)
            keys = _Keys(
                latents + (sequence * latents_per_sequence + left * latents_per_key) * size, latents_per_key * size,
                rope_keys + (sequence * rope_per_sequence + left * rope_per_key) * size, rope_per_key * size,
                minimum(right - left, _TILE_KEYS), where(goes_on, _TILE_KEYS, left * 0),
            )  # fmt: skip
            for offset in range(0, _TILE_KEYS * 4, VECTOR_BYTES):
                write(positions + offset, filled(-1))
            with when(mark_positions(positions, left, keys.count, own_valid)):
                _score(shape, some, keys)
                _weigh(shape, some, positions, start.cast("sitofp", F32), scale)
                _mix(shape, some, keys, height)


def _begin(shape: Shape, heads: _Heads, query: Value) -> None:
    dtype, operand = shape.dtype, shape.operand
    clear(heads.queries, heads.count * (_query_bytes(shape) // 4))
    for head in loop(0, heads.count):
        source = query + head * ((shape.plain + shape.rotary) * dtype.itemsize)
        target = heads.queries + head * _query_bytes(shape)
        copy(dtype, source, operand, target, shape.plain)
        rotary = target + round_up(shape.plain * operand.itemsize, CACHE_LINE)
        copy(dtype, source + shape.plain * dtype.itemsize, operand, rotary, shape.rotary)
        clear(heads.result(head), _partial_bytes(shape.value) // 4)
        write(heads.result(head) + _LARGEST, Value(F32(NO_SCORE)))


def _score(shape: Shape, heads: _Heads, keys: _Keys) -> None:
    dtype, operand, lanes = shape.dtype, shape.operand, LANES * shape.per_word
    for left in loop(0, keys.count, _SCORED_KEYS):
        parts = list(zip(*(keys.parts(left + key) for key in range(_SCORED_KEYS)), strict=True))
        for rope_key in parts[1]:
            for line in range(0, shape.rotary * dtype.itemsize, CACHE_LINE):
                prefetch(rope_key + keys.ahead * keys.rope_stride + line, keep=True)
        for top in loop(0, heads.count, _SCORED_HEADS):
            own = [
                heads.queries + minimum(top + head, heads.count - 1) * _query_bytes(shape)
                for head in range(_SCORED_HEADS)
            ]
            sums = [[Variable(filled(0)) for _ in range(_SCORED_KEYS)] for _ in own]
            skipped = 0, round_up(shape.plain * operand.itemsize, CACHE_LINE)
            for sources, width, skip in zip(parts, (shape.plain, shape.rotary), skipped, strict=True):
                for offset, count in strips(width, lanes):
                    vectors = [_as_operand(shape, key + offset * dtype.itemsize, count) for key in sources]
                    for query, own_sums in zip(own, sums, strict=True):
                        factor = read(query + skip + offset * operand.itemsize, VECTOR)
                        for vector, running in zip(vectors, own_sums, strict=True):
                            running.set(multiply_add(operand, vector, factor, running))
            scores = totals([running for line in sums for running in line])
            for head in range(_SCORED_HEADS):
                some = shuffle(scores, scores, range(head * _SCORED_KEYS, (head + 1) * _SCORED_KEYS))
                write(heads.score_line(top + head) + left * 4, some)


def _as_operand(shape: Shape, address: Value, count: Value | None) -> Value:
    if shape.per_word == 1:
        return load(shape.dtype, address, count)
    return load_bits(shape.dtype, address, count, 2 * LANES).view(F32, LANES)


def _weigh(shape: Shape, heads: _Heads, positions: Value, start: Value, scale: Value) -> None:
    """Each head's scores become its keys' weights, as operands."""
    offsets = range(0, _TILE_KEYS * 4, VECTOR_BYTES)
    seen = [read(positions + offset, VECTOR) >= start for offset in offsets]
    for head in loop(0, heads.count):
        line, result = heads.score_line(head), heads.result(head)
        scores = [
            where(own, read(line + at, VECTOR) * scale, -torch.inf) for own, at in zip(seen, offsets, strict=True)
        ]
        before = read(result + _LARGEST, F32)
        largest = maximum(before, totals([reduce(maximum, scores)], maximum).lane(0))
        weights, fade = [exp2(score - largest) for score in scores], exp2(spread(before - largest)).lane(0)
        write(result + _LARGEST, largest)
        write(result + _WEIGHT, read(result + _WEIGHT, F32) * fade + total(reduce(add, weights)))
        write(line + _TILE_KEYS * 4, fade)
        operands = weights if shape.per_word == 1 else map(to_pairs, weights[::2], weights[1::2])
        for offset, operand in zip(offsets, operands, strict=False):
            write(line + offset, operand)


def _mix(shape: Shape, heads: _Heads, keys: _Keys, height: int) -> None:
    places, size = (0, VECTOR_BYTES), shape.dtype.itemsize
    for offset, count in strips(shape.value, 2 * LANES):
        for top in loop(0, heads.count, height):
            cells = [heads.result(top + head) + _SUMS + offset * 4 for head in range(height)]
            lines = [heads.scores + (top + head) * _SCORE_LINE for head in range(height)]
            sums = [
                [Variable(read(cell + place, VECTOR) * read(line + _TILE_KEYS * 4, F32)) for place in places]
                for cell, line in zip(cells, lines, strict=True)
            ]
            for word in loop(0, ceil_div(keys.count, shape.per_word)):
                sources = [
                    keys.parts(word * shape.per_word + side)[0] + offset * size for side in range(shape.per_word)
                ]
                for source in sources:
                    prefetch(source + keys.ahead * keys.latent_stride, keep=True)
                vectors = _values(shape, sources, count)
                for line, own in zip(lines, sums, strict=True):
                    weight = spread(read(line + word * 4, F32))
                    for vector, running in zip(vectors, own, strict=True):
                        running.set(multiply_add(shape.operand, vector, weight, running))
            for cell, own in reversed(list(zip(cells, sums, strict=True))):  # a real head overwrites its padding
                for place, running in zip(places, own, strict=True):
                    write(cell + place, running)


def _values(shape: Shape, sources: list[Value], count: Value | None) -> list[Value]:
    """Two vectors of one key's, or of two keys' as pairs."""
    if shape.per_word == 1:
        return split(load(shape.dtype, sources[0], count, 2 * LANES))
    first, second = (load_bits(shape.dtype, source, count, 2 * LANES) for source in sources)
    pairs = shuffle(first, second, (lane + side for lane in range(2 * LANES) for side in (0, 2 * LANES)))
    return split(pairs.view(F32, 2 * LANES))


@Kernel
def _merge(
    row: Value, _: Value, partial: Value, out: Value, heads: Value, key_count: Value, segments: Value, starts: Value,
    ends: Value, *, dtype: torch.dtype, width: int,
) -> None:  # fmt: skip
    stride, (_, _, first, stop) = _partial_bytes(width), _reach(row // heads, starts, ends, key_count, segments)
    parts = partial + (row * segments + first) * stride, partial + (row * segments + stop) * stride, stride
    largest, weight = Variable(Value(F32(NO_SCORE))), Variable(Value(F32(0)))
    for part in loop(*parts):
        largest.set(maximum(largest, read(part + _LARGEST, F32)))
    for part in loop(*parts):
        fade = exp2(spread(read(part + _LARGEST, F32) - largest)).lane(0)
        weight.set(weight + fade * read(part + _WEIGHT, F32))
        write(part + _WEIGHT, fade)
    for offset, count in strips(width):
        mixed = Variable(filled(0))
        for part in loop(*parts):
            mixed.set(fma(read(part + _SUMS + offset * 4, VECTOR), spread(read(part + _WEIGHT, F32)), mixed))
        store(
            dtype, out + (row * width + offset) * dtype.itemsize, where(weight.equals(0.0), 0.0, mixed / weight), count
        )
