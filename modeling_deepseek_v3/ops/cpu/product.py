"""The grouped matrix product under every projection: groups of tokens, each against a matrix of its own."""

import struct
from enum import IntEnum
from functools import cache
from typing import Any

import torch

from . import across, along, integers
from .decoder import Decoder
from .groups import Groups, span_of
from .language import F32, Value, Variable, cases, ceil_div, item, loop, minimum, read, when, where, write
from .launch import Kernel, Routine, address_of, reserve
from .matrices import Entry, Table
from .packing import Packing, Rows, Tokens, packing_for
from .rounding import PanelRounding, Rounding, can_round, rounding_for
from .rows import Matrix
from .target import LANES
from .tiles import (
    FEW_TOKENS,
    MANY_TOKENS,
    OUTPUTS_ACROSS,
    OUTPUTS_ALONG,
    STREAMED_OUTPUTS,
    TILE_BYTES,
    TILE_TOKENS,
    Tile,
    stride_for,
)
from .vectors import LOG2_E, VECTOR, clear, copy, dot, exp2, fma, load, spread, store, strips

_SCRATCH_BYTES = max(along.SCRATCH_BYTES, across.SCRATCH_BYTES, integers.SCRATCH_BYTES)
# For each decoder: the address and the stride of its packed activations, and its loop for each count of tokens.
_KIND = struct.Struct(f"{2 + MANY_TOKENS}q")
_TASKS_PER_THREAD = 2
_LEAST_TASK_WORK = 2**16  # multiplications that are worth waking a thread for


class Finish(IntEnum):
    """What becomes of a tile."""

    STORE = 0
    STORE_FP32 = 1
    SWIGLU = 2  # each group has two matrices, gate and up
    MIX = 3  # times its gate, summed in FP32 with what other groups give the same row


def multiply(
    x: Rows, table: Table, groups: Groups, out: int, finish: Finish = Finish.STORE, bias: int = 0, out_width: int = 0
) -> None:
    """Write rows at `out`, in the dtype of `x` unless `finish` says FP32. So is the `bias`.

    They are contiguous, or `out_width` elements apart.
    """
    if not groups.sizes:
        return
    rows, width, decoders, entries, adapter, rank, may_round, _ = table
    rounds = may_round and x.dtype != torch.float32 and any(map(can_round, decoders))
    sizes = _sizes_for_rounding(groups) if rounds else groups.sizes
    kinds, sides = _prepare(x, table, sizes, rounds), 2 if finish is Finish.SWIGLU else 1
    address, shrunk, threads = address_of(entries), 0, torch.get_num_threads()
    if adapter is not None:
        shrunk = reserve("shrunk", groups.pairs * sides * rank * 4)
        stripes = min(threads, ceil_div(groups.pairs, groups.length))
        _shrink(
            groups.length * sides * stripes, 0, address, groups.spans, groups.sources, x.address, x.stride, width,
            shrunk, rank, sides, stripes, dtype=x.dtype, adapter=adapter,
        )  # fmt: skip

    # Where groups mix, one task takes a range of columns through all of them, in order.
    groups_per_task, strands = (groups.length, 1) if finish is Finish.MIX else (1, groups.length)
    sums = reserve("sums", groups.mixed_rows * rows * 4) if finish is Finish.MIX else 0
    work = groups.pairs * rows * max(width, 1)  # a head may have no inputs but its rotary ones
    wanted = min(threads * _TASKS_PER_THREAD, ceil_div(work, _LEAST_TASK_WORK))
    wanted -= wanted % threads if wanted > threads else 0
    spans_across = [decoder.span for decoder in decoders if table.sums_across(decoder)]
    unit = max(spans_across, default=1 if MANY_TOKENS not in sizes else integers.BAND if rounds else LANES)
    chunks = min(ceil_div(wanted, strands), ceil_div(rows, unit))
    most_tokens = TILE_TOKENS if MANY_TOKENS in sizes else max(sizes)
    _multiply(
        strands * chunks, _SCRATCH_BYTES + 2 * TILE_BYTES, address, address_of(kinds), rows, width, chunks,
        unit, most_tokens, OUTPUTS_ACROSS if spans_across else OUTPUTS_ALONG, groups_per_task, groups.spans,
        groups.sources, groups.targets, groups.gates, shrunk, rank, out, out_width or rows, bias, sums,
        groups.mixed_rows, finish, dtype=x.dtype, adapter=adapter,
    )  # fmt: skip


def _prepare(x: Rows, table: Table, sizes: frozenset[int], may_round: bool) -> bytes:
    """Pack or round `x` once for each order that the table's decoders want."""
    packed: dict[Packing | Rounding, tuple[int, int]] = {}
    kinds = b""
    for decoder in table.decoders:
        form, loops = _loops(decoder, x.dtype, table.sums_across(decoder), sizes, may_round)
        if form not in packed:
            packed[form] = form.apply(x, table.inputs, f"packed {len(packed)}")
        kinds += _KIND.pack(*packed[form], *loops)
    return kinds


def _sizes_for_rounding(groups: Groups) -> frozenset[int]:
    """The loops for few and for many tokens read other layouts, so all groups take the one that suits most.

    A group that is too large for its loop goes in batches.
    """
    if groups.pairs > FEW_TOKENS * groups.length:
        return frozenset({MANY_TOKENS})
    return frozenset(range(1, MANY_TOKENS)) if MANY_TOKENS in groups.sizes else groups.sizes


@cache
def _loops(
    decoder: Decoder, dtype: torch.dtype, is_across: bool, sizes: frozenset[int], may_round: bool
) -> tuple[Packing | Rounding, list[int]]:
    """Only the loops that may run are compiled. That for many tokens also takes the counts that have none."""
    form: Packing | Rounding = packing_for(decoder, dtype, is_across)
    if may_round and can_round(decoder) and not is_across:
        form = rounding_for(decoder, by_panels=MANY_TOKENS in sizes)
    made = {size: _make_tile.address(decoder=decoder, form=form, is_across=is_across, size=size) for size in sizes}
    return form, [made.get(size, made.get(MANY_TOKENS, 0)) for size in range(1, MANY_TOKENS + 1)]


@Routine
def _make_tile(
    matrix: Value, width: Value, packed: Value, stride: Value, sources: Value, count: Value, address: Value,
    tile_stride: Value, first: Value, length: Value, scratch: Value,
    *, decoder: Decoder, form: Packing | Rounding, is_across: bool, size: int,
) -> None:  # fmt: skip
    loops: Any = integers if isinstance(form, PanelRounding) else across if is_across else along
    operands = Matrix.at(decoder, matrix), Tokens(form, width, packed, stride, sources, count)
    if size == MANY_TOKENS:
        loops.by_panels(*operands, Tile(address, tile_stride, first, length), scratch)
    else:
        loops.stream(*operands, size, Tile(address, stride_for(STREAMED_OUTPUTS), first, length), scratch)


@Kernel
def _shrink(
    task: Value, _: Value, table: Value, spans: Value, sources: Value, x: Value, x_stride: Value, width: Value,
    shrunk: Value, largest_rank: Value, sides: Value, stripes: Value, *, dtype: torch.dtype, adapter: torch.dtype,
) -> None:  # fmt: skip
    """shrunk[pair, side] = scaling × x aᵀ"""
    side, (matrices, start, stop) = task // stripes % sides, span_of(spans, task // stripes // sides)
    entry = Entry(table, matrices * sides + side)
    for pair in loop(start + task % stripes, stop, stripes):
        source, target = x + item(sources, pair) * x_stride, shrunk + (pair * sides + side) * largest_rank * 4
        for row in loop(0, entry.rank):
            product = dot(adapter, entry.a + row * width * adapter.itemsize, dtype, source, width)
            write(target + row * 4, product * entry.scaling)


@Kernel
def _multiply(
    task: Value, scratch: Value, table: Value, kinds: Value, rows: Value, width: Value, chunks: Value, unit: Value,
    most_tokens: Value, panel_rows: Value, groups_per_task: Value, spans: Value, sources: Value, targets: Value,
    gates: Value, shrunk: Value, largest_rank: Value, out: Value, out_width: Value, bias: Value, sums: Value,
    mixed_rows: Value, finish: Value, *, dtype: torch.dtype, adapter: torch.dtype | None,
) -> None:  # fmt: skip
    tiles, first_group = scratch + _SCRATCH_BYTES, task // chunks * groups_per_task
    top, bottom = (minimum((task % chunks + end) * ceil_div(rows, unit) // chunks * unit, rows) for end in (0, 1))
    sides = finish.equals(int(Finish.SWIGLU)).cast("zext", task.llvm.type) + 1
    for row in loop(0, mixed_rows):
        clear(sums + (row * rows + top) * 4, bottom - top)
    for group in loop(first_group, first_group + groups_per_task):
        matrices, start, stop = span_of(spans, group)
        batches = where(stop > start, ceil_div(stop - start, most_tokens), 1)
        batch = ceil_div(stop - start, batches)  # equal batches, so that no small one is left over
        for pair in loop(start, stop, batch):
            count = minimum(stop - pair, batch)
            size = where(batch > FEW_TOKENS, MANY_TOKENS, count)
            tile_rows = where(batch > FEW_TOKENS, panel_rows, STREAMED_OUTPUTS)
            tile_stride = stride_for(tile_rows)
            for row in loop(top, bottom, tile_rows):
                height = minimum(bottom - row, tile_rows)
                for side in loop(0, sides):
                    entry, tile = Entry(table, matrices * sides + side), tiles + side * TILE_BYTES
                    own_kind = kinds + entry.kind * _KIND.size
                    _make_tile.call(
                        item(own_kind, 1 + size), entry.matrix, width, item(own_kind, 0), item(own_kind, 1),
                        sources + pair * 8, count, tile, tile_stride, row, height, scratch,
                    )  # fmt: skip
                    if adapter is not None:
                        for token in loop(0, where(entry.rank > 0, count, 0)):
                            own = shrunk + ((pair + token) * sides + side) * largest_rank * 4
                            _expand(entry, adapter, row, height, own, tile + token * tile_stride)
                for kind in cases(finish, Finish):
                    for token in loop(0, count):
                        element = item(targets, pair + token) * out_width + row
                        line, gate = tiles + token * tile_stride, gates + (pair + token) * 4
                        _finish(
                            kind, line, height, dtype, sums if kind == Finish.MIX else out, element, gate, bias, row
                        )
    for row in loop(0, mixed_rows):
        copy(
            torch.float32, sums + (row * rows + top) * 4, dtype, out + (row * rows + top) * dtype.itemsize, bottom - top
        )


def _expand(entry: Entry, adapter: torch.dtype, first: Value, height: Value, shrunk: Value, line: Value) -> None:
    for row in loop(0, height):
        b = entry.b + (first + row) * entry.rank * adapter.itemsize
        write(line + row * 4, read(line + row * 4, F32) + dot(adapter, b, torch.float32, shrunk, entry.rank))


def _finish(
    kind: int, line: Value, height: Value, dtype: torch.dtype, out: Value, element: Value, gate: Value, bias: Value,
    row: Value,
) -> None:  # fmt: skip
    stored = dtype if kind in (Finish.STORE, Finish.SWIGLU) else torch.float32
    for offset, count in strips(height):
        target, value = out + (element + offset) * stored.itemsize, Variable(read(line + offset * 4, VECTOR))
        if kind == Finish.SWIGLU:
            value.set(value / (1 + exp2(value * -LOG2_E)) * read(line + TILE_BYTES + offset * 4, VECTOR))
        elif kind == Finish.MIX:
            value.set(fma(value, spread(read(gate, F32)), load(stored, target, count)))
        elif kind == Finish.STORE:
            with when(bias > 0):
                value.set(value + load(dtype, bias + (row + offset) * dtype.itemsize, count))
        store(stored, target, value, count)
