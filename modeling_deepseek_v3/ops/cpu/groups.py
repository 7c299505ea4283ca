"""Which rows of activations meet which matrix."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .language import F32, Value, Variable, item, loop, read, when, write
from .launch import Kernel, address_of, reserve
from .tiles import MANY_TOKENS
from .vectors import clear

_SPAN_BYTES = 3 * 8


class Groups(NamedTuple):
    """A span (matrix, start, stop) turns input row sources[i] into output row targets[i], for i from start to stop."""

    length: int
    pairs: int  # no `stop` is larger
    sizes: frozenset[int]  # the lengths that spans may have, with MANY_TOKENS for all beyond a few
    spans: int  # the addresses of int64 arrays
    sources: int
    targets: int
    gates: int = 0  # FP32, one for each i
    mixed_rows: int = 0  # how many output rows there are, where groups share them
    memory: object = None


def span_of(spans: Value, group: Value) -> tuple[Value, Value, Value]:
    return item(spans, group * 3), item(spans, group * 3 + 1), item(spans, group * 3 + 2)


def interleaved_groups(groups: int, tokens: int) -> Groups:
    """Row i of both input and output belongs to matrix i % groups."""
    return _in_memory(_interleaved(groups, tokens), groups, groups * tokens, (tokens,))


def fanned_groups(groups: int, tokens: int) -> Groups:
    """Every input row meets every matrix. The output rows are interleaved."""
    memory = _interleaved.__wrapped__(groups, tokens) + np.tile(np.arange(tokens, dtype=np.int64), groups).tobytes()
    interleaved = _in_memory(memory, groups, groups * tokens, (tokens,))
    return interleaved._replace(sources=interleaved.targets + groups * tokens * 8)


def consecutive_groups(ranges: Sequence[tuple[int, int]], rows: int) -> Groups:
    """Rows ranges[g] of both input and output belong to matrix g."""
    spans = np.array([(matrix, *bounds) for matrix, bounds in enumerate(ranges)], np.int64)
    memory = spans.tobytes() + np.arange(rows, dtype=np.int64).tobytes()
    return _in_memory(memory, len(ranges), rows, (stop - start for start, stop in ranges))


def by_expert(indices: int, gates: int, tokens: int, top_k: int, present: tuple[int, ...]) -> tuple[Groups, Groups]:
    """From tokens to their (token, expert) pairs sorted by expert, and back. Matrix g is that of expert present[g]."""
    pairs, places = tokens * top_k, _places(present)
    count = min(len(present), pairs)
    spans = reserve("plan", count * _SPAN_BYTES + pairs * (8 + 8 + 4))
    own_tokens = spans + count * _SPAN_BYTES
    order, own_gates = own_tokens + pairs * 8, own_tokens + pairs * 16
    _sort(
        1, len(present) * 8, indices, gates, pairs, top_k, address_of(places), len(places) // 8, len(present), spans,
        count, own_tokens, order, own_gates,
    )  # fmt: skip
    shared = count, pairs, _sizes(range(min(tokens, MANY_TOKENS) + 1)), spans
    return Groups(*shared, own_tokens, order), Groups(*shared, order, own_tokens, own_gates, tokens)


def _sizes(lengths: Iterable[int]) -> frozenset[int]:
    return frozenset(min(length, MANY_TOKENS) for length in lengths if length > 0)


def _in_memory(spans_then_rows: bytes, count: int, pairs: int, lengths: Iterable[int]) -> Groups:
    spans = address_of(spans_then_rows)
    rows = spans + count * _SPAN_BYTES
    return Groups(count, pairs, _sizes(lengths), spans, rows, rows, 0, 0, spans_then_rows)


@lru_cache(maxsize=64)
def _interleaved(groups: int, tokens: int) -> bytes:
    spans = np.array([(group, group * tokens, (group + 1) * tokens) for group in range(groups)], np.int64)
    return spans.tobytes() + np.arange(groups * tokens, dtype=np.int64).reshape(tokens, groups).T.tobytes()


def _places(present: tuple[int, ...]) -> bytes:
    """For each expert its place in `present`, or -1."""
    places = np.full(max(present) + 1, -1, np.int64)
    places[list(present)] = range(len(present))
    return places.tobytes()


@Kernel
def _sort(
    _: Value, cursors: Value, indices: Value, gates: Value, pairs: Value, top_k: Value, places: Value, experts: Value,
    matrices: Value, spans: Value, span_count: Value, tokens: Value, order: Value, sorted_gates: Value,
) -> None:  # fmt: skip
    """A counting sort. Spans that no expert needs stay empty."""

    def present_pairs() -> Iterator[tuple[Value, Value]]:
        for pair in loop(0, pairs):
            expert = item(indices, pair)
            with when((expert >= 0) & (expert < experts)), when(item(places, expert) >= 0):
                cursor = cursors + item(places, expert) * 8
                yield pair, read(cursor)
                write(cursor, read(cursor) + 1)

    clear(cursors, matrices * 2)
    clear(spans, span_count * (_SPAN_BYTES // 4))
    for _counting in present_pairs():
        pass
    span, start = Variable(spans), Variable(0)
    for matrix in loop(0, matrices):
        size = item(cursors, matrix)
        write(cursors + matrix * 8, start)
        with when(size > 0):
            for field, value in enumerate((matrix, start, start + size)):
                write(span + field * 8, value)
            span.set(span + _SPAN_BYTES)
        start.set(start + size)
    for pair, place in present_pairs():
        write(tokens + place * 8, pair // top_k)
        write(order + place * 8, place)
        write(sorted_gates + place * 4, read(gates + pair * 4, F32))
