"""The grouped matrix product under every projection: groups of tokens, each against a matrix of its own."""

from enum import IntEnum
from functools import cache
from typing import NamedTuple

import torch

from .groups import Groups, span_of
from .language import F32, Value, Variable, cases, ceil_div, item, loop, minimum, read, round_up, when, where, write
from .launch import Kernel, address_of, reserve
from .matrices import Entry, Table
from .target import CACHE_LINE, LANES, operand_dtype
from .tiles import SCRATCH_BYTES, SPAN, TILE_BYTES, TILE_TOKENS, Tokens, multiply_tile, tile_shape
from .vectors import LOG2_E, VECTOR, clear, copy, dot, exp2, fma, load, spread, store, strips

_ROWS_PER_PACKING_TASK = 32
_TASKS_PER_THREAD = 2
_LEAST_TASK_WORK = 2**17  # multiplications that are worth waking a thread for


class Finish(IntEnum):
    """What becomes of a tile."""

    STORE = 0
    STORE_FP32 = 1
    SWIGLU = 2  # each group has two matrices, gate and up
    MIX = 3  # times its gate, summed in FP32 with what other groups give the same row


class Rows(NamedTuple):
    """A matrix of activations in memory."""

    address: int
    dtype: torch.dtype
    length: int
    stride: int  # in bytes


def multiply(x: Rows, table: Table, groups: Groups, out: int, finish: Finish = Finish.STORE, bias: int = 0) -> None:
    """Write contiguous rows at `out`, in the dtype of `x` unless `finish` says FP32. So is the `bias`."""
    (dtype, rows, width, block), entries, adapter, rank = table
    operand, stride = _packing(x.dtype, dtype, width)
    packed, sides = reserve("packed", x.length * stride), 2 if finish is Finish.SWIGLU else 1
    tasks = ceil_div(x.length, _ROWS_PER_PACKING_TASK)
    _pack(tasks, 0, x.address, x.stride, x.length, width, packed, stride, dtype=x.dtype, operand=operand)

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
    wanted = min(threads * _TASKS_PER_THREAD, ceil_div(groups.pairs * rows * width, _LEAST_TASK_WORK))
    chunk = round_up(ceil_div(rows, ceil_div(wanted, strands)), LANES)
    _multiply(
        strands * ceil_div(rows, chunk), SCRATCH_BYTES + 2 * TILE_BYTES, address, rows, width, block[0], chunk,
        groups_per_task, groups.spans, groups.sources, groups.targets, groups.gates, packed, stride, shrunk, rank,
        out, bias, sums, groups.mixed_rows, finish, dtype=x.dtype, weight=dtype, operand=operand, adapter=adapter,
    )  # fmt: skip


@cache
def _packing(dtype: torch.dtype, weight: torch.dtype, width: int) -> tuple[torch.dtype, int]:
    operand = operand_dtype(dtype, weight)
    return operand, round_up(width, SPAN) * operand.itemsize + CACHE_LINE


@Kernel
def _pack(
    task: Value, _: Value, x: Value, x_stride: Value, count: Value, width: Value, packed: Value, stride: Value,
    *, dtype: torch.dtype, operand: torch.dtype,
) -> None:  # fmt: skip
    """Rows as `tiles` reads them: a partial last span is moved to the end of a span of zeros."""
    whole, rest, size = width // SPAN * SPAN, width % SPAN, operand.itemsize
    first = task * _ROWS_PER_PACKING_TASK
    for row in loop(first, minimum(first + _ROWS_PER_PACKING_TASK, count)):
        source, target = x + row * x_stride, packed + row * stride
        copy(dtype, source, operand, target, whole)
        with when(rest > 0):
            clear(target + whole * size, SPAN * size // 4)
            copy(dtype, source + whole * dtype.itemsize, operand, target + (whole + SPAN - rest) * size, rest)


@Kernel
def _shrink(
    task: Value, _: Value, table: Value, spans: Value, sources: Value, x: Value, x_stride: Value, width: Value,
    shrunk: Value, largest_rank: Value, sides: Value, stripes: Value, *, dtype: torch.dtype, adapter: torch.dtype,
) -> None:  # fmt: skip
    """shrunk[pair, side] = scaling × x aᵀ"""
    side, (matrices, start, stop) = task // stripes % sides, span_of(spans, task // stripes // sides)
    entry = Entry(table, matrices * sides + side, adapter, width, width)
    for pair in loop(start + task % stripes, stop, stripes):
        source, target = x + item(sources, pair) * x_stride, shrunk + (pair * sides + side) * largest_rank * 4
        for row in loop(0, entry.rank):
            product = dot(adapter, entry.a + row * width * adapter.itemsize, dtype, source, width)
            write(target + row * 4, product * entry.scaling)


@Kernel
def _multiply(
    task: Value, scratch: Value, table: Value, rows: Value, width: Value, block_height: Value, chunk: Value,
    groups_per_task: Value, spans: Value, sources: Value, targets: Value, gates: Value, packed: Value, stride: Value,
    shrunk: Value, largest_rank: Value, out: Value, bias: Value, sums: Value, mixed_rows: Value, finish: Value,
    *, dtype: torch.dtype, weight: torch.dtype, operand: torch.dtype, adapter: torch.dtype | None,
) -> None:  # fmt: skip
    chunks, tiles = ceil_div(rows, chunk), scratch + SCRATCH_BYTES
    top, first_group = task % chunks * chunk, task // chunks * groups_per_task
    bottom, sides = minimum(top + chunk, rows), finish.equals(int(Finish.SWIGLU)).cast("zext", task.llvm.type) + 1
    for row in loop(0, mixed_rows):
        clear(sums + (row * rows + top) * 4, bottom - top)
    for group in loop(first_group, first_group + groups_per_task):
        matrices, start, stop = span_of(spans, group)
        batches = where(stop > start, ceil_div(stop - start, TILE_TOKENS), 1)
        batch = ceil_div(stop - start, batches)  # equal batches, so that no small one is left over
        for pair in loop(start, stop, batch):
            tokens = Tokens(operand, packed, stride, sources + pair * 8, minimum(stop - pair, batch))
            tile_rows, tile_stride = tile_shape(tokens.count)
            for row in loop(top, bottom, tile_rows):
                height = minimum(bottom - row, tile_rows)
                for side in loop(0, sides):
                    entry, tile = (
                        Entry(table, matrices * sides + side, weight, width, block_height),
                        tiles + side * TILE_BYTES,
                    )
                    multiply_tile(entry.matrix, entry.first_row + row, height, tokens, tile, scratch)
                    if adapter is not None:
                        for token in loop(0, where(entry.rank > 0, tokens.count, 0)):
                            own = shrunk + ((pair + token) * sides + side) * largest_rank * 4
                            _expand(entry, adapter, entry.first_row + row, height, own, tile + token * tile_stride)
                for kind in cases(finish, Finish):
                    for token in loop(0, tokens.count):
                        element = item(targets, pair + token) * rows + row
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
