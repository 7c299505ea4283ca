"""The gradient of expanded attention, recomputing each tile of probabilities from the forward pass's statistics.

A task is one head of one sequence. Lanes run over queries, except in the two products that sum over them.
"""

from functools import cache
from itertools import accumulate
from types import SimpleNamespace

import torch
from torch import Tensor

from ..operands import KeyMask
from .flash import LINE, PADDING, TILE_KEYS, TILE_ROWS, Shape, mark_positions, mask_arguments, sees
from .language import (
    F32,
    I32,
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
    when,
    where,
    write,
)
from .launch import Kernel
from .target import CACHE_LINE, LANES, REGISTERS, VECTOR_BYTES
from .vectors import (
    LOG2_E,
    VECTOR,
    clear,
    copy,
    dot,
    exp2,
    gather,
    load_bits,
    outer_tile,
    store,
    strips,
    to_pairs,
)

_HEIGHT = REGISTERS // 4
_COLUMNS = range(0, LINE, VECTOR_BYTES)


def gradients(tensors: tuple[Tensor, ...], shape: Shape, mask: KeyMask, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Of the first three `tensors`: query, expanded, rotary keys, output, statistics, and the output's gradient."""
    query, expanded, *_ = given = [tensor.contiguous() for tensor in tensors]
    (batch, queries, heads, _), keys = query.shape, expanded.shape[1]
    results = (
        query.new_empty(query.shape),
        query.new_empty(expanded.shape),
        query.new_empty(batch, keys, heads, shape.rotary),
    )
    layout = _layout(shape)
    _differentiate(
        batch * heads, layout.shared["end"] + ceil_div(queries, TILE_ROWS) * layout.state["end"],
        *(tensor.data_ptr() for tensor in (*given, *results)), queries, keys, heads, *mask_arguments(mask), scale,
        shape=shape,
    )  # fmt: skip
    return results[0], results[1], results[2].sum(2)


class _Layout:
    """Scratch memory. A staged row is a key or a query, then its value or its output's gradient, each padded."""

    def __init__(self, shape: Shape) -> None:
        self.key, value = round_up(shape.plain + shape.rotary, 2 * LANES), round_up(shape.value, 2 * LANES)
        self.width, per_word = self.key + value, shape.per_word
        self.key_words, self.words = self.key // per_word, self.width // per_word
        self.row, self.wide = (
            round_up(self.words * 4, CACHE_LINE) | CACHE_LINE,
            round_up(self.width * 4, CACHE_LINE) | CACHE_LINE,
        )
        tile, sums = TILE_KEYS * LINE, TILE_KEYS * self.wide
        self.shared = _offsets(
            positions=TILE_KEYS * 4, rows=TILE_KEYS * self.row, paired=sums, sums=sums, scores=tile, of_shares=tile,
            shares=tile, of_scores=tile, of_scores_paired=tile,
        )  # fmt: skip
        self.state = _offsets(
            reach=LINE, starts=LINE, ends=LINE, largest=LINE, factor=LINE, baseline=LINE, turned=self.words * LINE,
            paired=TILE_ROWS // per_word * self.wide, sums=round_up(self.key, _HEIGHT) * LINE,
        )  # fmt: skip


_layout = cache(_Layout)


def _offsets(**sizes: int) -> dict[str, int]:
    starts = accumulate((round_up(size, CACHE_LINE) for size in sizes.values()), initial=0)
    return dict(zip([*sizes, "end"], starts, strict=True))


def _at(base: Value, offsets: dict[str, int]) -> SimpleNamespace:
    return SimpleNamespace(**{name: base + offset for name, offset in offsets.items()})


@Kernel
def _differentiate(
    task: Value, scratch: Value, query: Value, expanded: Value, rope_keys: Value, out: Value, statistics: Value,
    of_out: Value, of_query: Value, of_expanded: Value, of_rope_keys: Value, queries: Value, keys: Value, heads: Value,
    starts: Value, ends: Value, valid: Value, valid_count: Value, scale: Real, *, shape: Shape,
) -> None:  # fmt: skip
    layout, (dtype, plain, rotary, value, _), operand = _layout(shape), shape, shape.operand
    size, sequence, head, shared = dtype.itemsize, task // heads, task % heads, _at(scratch, layout.shared)
    visible = where(valid > 0, minimum(keys, valid_count), keys)

    def state_of(top: Value) -> SimpleNamespace:
        return _at(shared.end + top // TILE_ROWS * layout.state["end"], layout.state)

    def stage(row: Value, source: Value, column: int, width: int) -> None:
        copy(dtype, source, operand, shared.rows + row * layout.row + column * operand.itemsize, width)

    for top in loop(0, queries, TILE_ROWS):
        state, highest = state_of(top), Variable(0)
        clear(state.reach, layout.state["end"] // 4)
        clear(shared.rows, TILE_ROWS * layout.row // 4)
        for lane in loop(0, minimum(queries - top, TILE_ROWS)):
            token = sequence * queries + top + lane
            row, end = token * heads + head, minimum(item(ends, token), visible)
            own_out, own_gradient = (rows + row * (value * size) for rows in (out, of_out))
            stage(lane, query + row * ((plain + rotary) * size), 0, plain + rotary)
            stage(lane, own_gradient, layout.key, value)
            with when(starts > 0):
                write(state.starts + lane * 4, maximum(item(starts, token), 0).cast("sitofp", F32))
            write(state.ends + lane * 4, end.cast("sitofp", F32))
            write(state.largest + lane * 4, read(statistics + row * 8, F32))
            write(state.factor + lane * 4, 1 / read(statistics + row * 8 + 4, F32))
            write(state.baseline + lane * 4, dot(dtype, own_out, dtype, own_gradient, value))
            highest.set(maximum(highest, end))
        write(state.reach, highest)
        _pair_rows(shape, shared.rows, TILE_ROWS, layout.width, state.paired)
        for word in loop(0, layout.words):
            for vector, column in enumerate(_COLUMNS):
                write(
                    state.turned + word * LINE + column,
                    gather(shared.rows + vector * LANES * layout.row + word * 4, layout.row),
                )

    for left in loop(0, keys, TILE_KEYS):
        count, first = minimum(keys - left, TILE_KEYS), sequence * keys + left
        clear(shared.rows, TILE_KEYS * layout.row // 4)
        clear(shared.sums, TILE_KEYS * layout.wide // 4)
        for key in loop(0, count):
            source = expanded + ((first + key) * heads + head) * ((plain + value) * size)
            stage(key, source, 0, plain)
            stage(key, rope_keys + (first + key) * (rotary * size), plain, rotary)
            stage(key, source + plain * size, layout.key, value)
        _pair_rows(shape, shared.rows, TILE_KEYS, layout.key, shared.paired)
        own_valid = where(valid > 0, valid + sequence * valid_count, 0)
        with when(mark_positions(shared.positions, left, maximum(minimum(visible - left, count), 0), own_valid)):
            for top in loop(0, queries, TILE_ROWS):
                state = state_of(top)
                seen = minimum(read(state.reach) - left, count)
                with when(seen > 0):
                    _update(shape, shared, state, round_up(seen, PADDING), scale)
        for key in loop(0, count):
            sums, row = shared.sums + key * layout.wide, (first + key) * heads + head
            target = of_expanded + row * ((plain + value) * size)
            copy(torch.float32, sums, dtype, target, plain)
            copy(torch.float32, sums + plain * 4, dtype, of_rope_keys + row * (rotary * size), rotary)
            copy(torch.float32, sums + layout.key * 4, dtype, target + plain * size, value)

    for index in loop(0, queries):
        target = of_query + ((sequence * queries + index) * heads + head) * ((plain + rotary) * size)
        for offset, lanes in strips(plain + rotary):
            sums = gather(state_of(index).sums + offset * LINE + index % TILE_ROWS * 4, LINE)
            store(dtype, target + offset * size, sums, lanes)


def _pair_rows(shape: Shape, rows: Value, count: int, width: int, target: Value) -> None:
    """For a sum over the rows: each word holds one column, of as many rows as fit."""
    layout, operand = _layout(shape), shape.operand
    for word in loop(0, count // shape.per_word):
        for column in loop(0, width, LANES):
            source = rows + word * shape.per_word * layout.row + column * operand.itemsize
            bits = load_bits(operand, source)
            if shape.per_word == 2:
                bits = bits.cast("zext", I32) | (load_bits(operand, source + layout.row).cast("zext", I32) << 16)
            write(target + word * layout.wide + column * 4, bits)


def _update(shape: Shape, shared: SimpleNamespace, state: SimpleNamespace, keys: Value, scale: Value) -> None:
    """One tile of queries against one tile of keys."""
    layout, operand, per_word = _layout(shape), shape.operand, shape.per_word
    across = _HEIGHT, len(_COLUMNS)
    for target, first, stop in (
        (shared.scores, 0, layout.key_words),
        (shared.of_shares, layout.key_words, layout.words),
    ):
        for top in loop(0, keys, _HEIGHT):
            words, lines = shared.rows + top * layout.row + first * 4, state.turned + first * LINE
            outer_tile(
                operand, target + top * LINE, LINE, across, False, stop - first, words, (layout.row, 4), lines, LINE
            )

    for word in loop(0, keys // per_word):
        for column in _COLUMNS:
            largest, factor, baseline = (
                read(line + column, VECTOR) for line in (state.largest, state.factor, state.baseline)
            )
            of_scores = []
            for key in (word * per_word + side for side in range(per_word)):
                score, of_share = (
                    read(lines + key * LINE + column, VECTOR) for lines in (shared.scores, shared.of_shares)
                )
                is_seen = sees(state.starts + column, state.ends + column, shared.positions + key * 4)
                share = where(is_seen, exp2(score * (scale * LOG2_E) - largest) * factor, 0.0)
                of_scores.append(share * (of_share - baseline) * scale)
                store(operand, shared.shares + key * LINE + column // per_word, share)
                store(operand, shared.of_scores + key * LINE + column // per_word, of_scores[-1])
            paired = of_scores[0] if per_word == 1 else to_pairs(of_scores[0], of_scores[1], interleave=True)
            write(shared.of_scores_paired + word * LINE + column, paired)

    for top in loop(0, layout.key, _HEIGHT):
        words, lines = shared.paired + top * 4, shared.of_scores_paired
        outer_tile(
            operand, state.sums + top * LINE, LINE, across, True, keys // per_word, words, (4, layout.wide), lines, LINE
        )
    for factors, first, stop in ((shared.of_scores, 0, layout.key), (shared.shares, layout.key, layout.width)):
        for left in loop(first, stop, 2 * LANES):
            for top in loop(0, keys, _HEIGHT):
                corner, lines = shared.sums + top * layout.wide + left * 4, state.paired + left * 4
                outer_tile(
                    operand,
                    corner,
                    layout.wide,
                    (_HEIGHT, 2),
                    True,
                    TILE_ROWS // per_word,
                    factors + top * LINE,
                    (LINE, 4),
                    lines,
                    layout.wide,
                )
