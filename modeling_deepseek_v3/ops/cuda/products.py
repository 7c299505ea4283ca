# mypy: allow-untyped-defs
"""Rows times a matrix, or times the matrix of each row's group: one kernel for single rows and one for tiles."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .activations import QUANTIZED_WIDTH, Rows
from .decoders import Matrix, decode_rows, decode_tile, locate, scale_runs, tile_scale
from .decoders.floats import load
from .device import Gpu, cdiv, gpu_of, launch, padded


class Groups(NamedTuple):
    """Which matrix of a bank each output row takes: either `indices` or `bounds` says."""

    size: int
    indices: Tensor | None = None  # the group of each row
    bounds: Tensor | None = None  # group g has the rows order[bounds[g] : bounds[g + 1]]
    order: Tensor | None = None  # None where the rows are already sorted


class Tiles(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    registers: int | None = None  # the most that a thread may use


def is_row_by_row(rows: int, groups: Groups | None) -> bool:
    return rows == 1 if groups is None else groups.bounds is None


def multiply(x: Rows, matrix: Matrix, out: Tensor, groups: Groups | None = None, add: float | None = None) -> None:
    """Write x matrixᵀ into the contiguous `out`, or with `add`, add that multiple of it.

    If `out` has k times the rows of x, each row of x serves k in turn. Rows of an absent group are left as they are.
    """
    rows = len(out)
    if is_row_by_row(rows, groups):
        return multiply_rows(x.values, matrix, out, groups, add)
    count = 1 if groups is None else groups.size
    tiles = choose_tiles(gpu_of(out), x.values.element_size(), matrix, cdiv(rows, count), min(rows, count))
    row_tiles = min(rows, cdiv(rows, tiles.rows) + count - 1)  # no fewer than any spread of the rows needs
    return launch(
        _multiply_tiles,
        (row_tiles * cdiv(matrix.outputs, tiles.outputs),),
        out,
        x.values,
        x.scales,
        matrix,
        *((None, None) if groups is None else (groups.bounds, groups.order)),
        add,
        rows,
        count,
        x.values.stride(0),
        0 if x.scales is None else x.scales.stride(1),
        rows // max(len(x.values), 1),
        GROUPS=padded(count),
        ROWS=tiles.rows,
        OUTPUTS=tiles.outputs,
        INPUTS=tiles.inputs,
        IS_WHOLE=matrix.outputs % tiles.outputs == matrix.inputs % tiles.inputs == 0,
        SHARES_SCALE=matrix.shares_scale(tiles.outputs, tiles.inputs),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        maxnreg=tiles.registers,
    )


def multiply_rows(
    x: Tensor, matrix: Matrix, out: Tensor, groups: Groups | None, add: float | None = None, up: Matrix | None = None
) -> None:
    """`multiply` without tensor cores. With an `up` of the same `row_tile`, it gives silu(x matrixᵀ) × x upᵀ."""
    outputs, inputs, run = row_tile(gpu_of(out), matrix, len(out))
    launch(
        _multiply_rows,
        (cdiv(matrix.outputs, outputs), len(out)),
        out,
        x,
        matrix,
        up,
        *((None, 1) if groups is None else (groups.indices, groups.size)),
        add,
        x.stride(0),
        len(out) // len(x),
        OUTPUTS=outputs,
        INPUTS=inputs,
        RUN=run,
        GATED=up is not None,
    )


def row_tile(gpu: Gpu, matrix: Matrix, rows: int) -> tuple[int, int, int]:
    """The outputs and inputs that a program takes at a time, and how many inputs it sums before it scales them."""
    filling = padded(rows * matrix.outputs // (4 * gpu.processors))  # the most that leave two programs to a processor
    return matrix.row_tile(padded(matrix.inputs), filling)


def choose_tiles(gpu: Gpu, x_itemsize: int, matrix: Matrix, rows: int, groups: int) -> Tiles:
    """For `groups` products of about `rows` rows each."""
    if x_itemsize == 4:  # exactness is the point of FP32, and each product takes three passes
        tiles = Tiles(16 if rows <= 16 else 32, 64, 32, 4, 3)
    elif x_itemsize == 1:  # on Hopper three programs share a processor: one rescales while the others multiply
        tiles = Tiles(64, 128, QUANTIZED_WIDTH, 4, 3, 168 if gpu.capability == 90 else None)
    elif rows > 64:
        tiles = Tiles(128, 128, 64 if matrix.itemsize <= 4 else 32, 8, 3)
    else:  # bound by memory: narrow the tiles until every processor has some, and keep many loads in flight
        height, (width, depth) = 16 if rows <= 12 else 32, matrix.thin_tile()
        while width > 32 and groups * cdiv(rows, height) * cdiv(matrix.outputs, width) < 2 * gpu.processors:
            width //= 2
        tiles = Tiles(height, width, depth, 4, 4 if width >= 128 else 6)
    if x_itemsize > 1:  # an adapter is narrow on one side
        outputs, inputs = min(tiles.outputs, padded(matrix.outputs, 16)), min(tiles.inputs, padded(matrix.inputs, 32))
        tiles = tiles._replace(outputs=outputs, inputs=inputs)
    stage = tiles.inputs * (tiles.rows * x_itemsize + tiles.outputs * matrix.itemsize)
    return tiles._replace(stages=max(min(tiles.stages, gpu.shared_memory // stage - 1), 1))


@triton.jit
def _store(out, values, add, mask):
    if add is not None:
        values = values * add + tl.load(out, mask).to(tl.float32)
    tl.store(out, values, mask)


@triton.jit
def _row_product(x, matrix, group, first, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, RUN: tl.constexpr):
    parts = locate(matrix, group)
    total = tl.zeros((OUTPUTS, INPUTS // RUN), tl.float32)
    for start in range(0, matrix.inputs, INPUTS):
        # Where the two loads spread over the threads differently, Triton moves the earlier through shared memory.
        # That must be x. With floats nothing moves: a thread takes the same run of inputs from x and from each row.
        inputs = tl.max_contiguous(start + tl.arange(0, INPUTS), RUN)[None, :]
        values = load(x + inputs, inputs < matrix.inputs).to(tl.float32)
        terms = decode_rows(matrix, parts, first, start, OUTPUTS, INPUTS, RUN) * values
        sums = tl.sum(tl.reshape(terms, (OUTPUTS, INPUTS // RUN, RUN)), 2)
        total += scale_runs(matrix, parts, sums, first, start, RUN)
    return tl.sum(total, 1)


@triton.jit(do_not_specialize=["groups", "repeats"])
def _multiply_rows(
    out, x, matrix, up, indices, groups, add, x_stride, repeats,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, RUN: tl.constexpr, GATED: tl.constexpr,
):  # fmt: skip
    first, row = tl.program_id(0) * OUTPUTS, tl.program_id(1).to(tl.int64)
    group = None
    if indices is not None:
        group = tl.load(indices + row)
        if tl.load(matrix.data + group, (group >= 0) & (group < groups), 0) == 0:
            return
    x += (tl.program_id(1) // repeats).to(tl.int64) * x_stride
    values = _row_product(x, matrix, group, first, OUTPUTS, INPUTS, RUN)
    if GATED:  # Triton 3.6 cannot compare a tuple that holds None with None
        values *= tl.sigmoid(values) * _row_product(x, up, group, first, OUTPUTS, INPUTS, RUN)
    outputs = first + tl.arange(0, OUTPUTS)
    _store(out + row * matrix.outputs + outputs, values, add, outputs < matrix.outputs)


@triton.jit
def dot(left, right, total):
    """Accumulated in FP32. Plain TF32 would round FP32 operands to ten bits."""
    if left.dtype == tl.float32:
        return tl.dot(left, right, total, input_precision="tf32x3")
    else:  # noqa: RET505 - Triton compiles what follows a return
        return tl.dot(left, right, total)


@triton.jit
def tile_product(
    x, x_scales, scale_stride, matrix, parts, first, last, start, stop,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, IS_WHOLE: tl.constexpr, SHARES_SCALE: tl.constexpr,
):  # fmt: skip
    """The rows that `x` points to, times the window of a matrix from output `first` and over inputs start:stop."""
    total = tl.zeros((x.shape[0], OUTPUTS), tl.float32)
    for offset in range(0, stop - start, INPUTS):
        steps = offset + tl.arange(0, INPUTS)[None, :]
        values = load(x[:, None] + steps, None if IS_WHOLE else steps < stop - start)
        weights = decode_tile(
            matrix, parts, first, last, start + offset, stop, values.dtype, OUTPUTS, INPUTS, IS_WHOLE, SHARES_SCALE
        )
        if SHARES_SCALE:  # each block is summed apart, since FP8 tensor cores keep too few bits for a long sum
            factor = tile_scale(matrix, parts, first, start + offset)
            if x_scales is not None:
                factor *= tl.load(x_scales + offset // INPUTS * scale_stride)[:, None]
            total += dot(values, weights, tl.zeros_like(total)) * factor
        else:
            total = dot(values, weights, total)
    return total


@triton.jit(do_not_specialize=["row_count", "groups", "scale_stride", "repeats"])
def _multiply_tiles(
    out, x, x_scales, matrix, bounds, order, add, row_count, groups, x_stride, scale_stride, repeats,
    GROUPS: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    IS_WHOLE: tl.constexpr, SHARES_SCALE: tl.constexpr,
):  # fmt: skip
    # Programs that run together cover a patch eight tiles high, and so share their operands in the L2 cache.
    across = tl.cdiv(matrix.outputs, OUTPUTS)
    tile, column = tl.swizzle2d(
        tl.program_id(0) // across, tl.program_id(0) % across, tl.num_programs(0) // across, across, 8
    )
    if bounds is None:
        parts = locate(matrix, None)
        first_row, last_row = tile * ROWS, row_count
    else:
        every = tl.arange(0, GROUPS)
        sizes = tl.load(bounds + every + 1, every < groups, 0) - tl.load(bounds + every, every < groups, 0)
        tiles = tl.cdiv(sizes.to(tl.int32), ROWS)
        is_before = tl.cumsum(tiles, 0) <= tile
        group = tl.sum(is_before.to(tl.int32), 0)
        if tl.load(matrix.data + group, group < groups, 0) == 0:
            return
        parts = locate(matrix, group)
        first_row = tl.load(bounds + group).to(tl.int32) + (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * ROWS
        last_row = tl.load(bounds + group + 1).to(tl.int32)

    places = first_row + tl.arange(0, ROWS)
    rows = tl.minimum(places, last_row - 1)  # repeating the last row spares the loop a mask
    if order is not None:
        rows = tl.load(order + rows)
    sources, first = rows // repeats, column * OUTPUTS
    total = tile_product(
        x + sources.to(tl.int64) * x_stride, None if x_scales is None else x_scales + sources, scale_stride,
        matrix, parts, first, matrix.outputs, 0, matrix.inputs, OUTPUTS, INPUTS, IS_WHOLE, SHARES_SCALE,
    )  # fmt: skip
    outputs = first + tl.arange(0, OUTPUTS)[None, :]
    mask = (places < last_row)[:, None] & (outputs < matrix.outputs)
    _store(out + rows.to(tl.int64)[:, None] * matrix.outputs + outputs, total, add, mask)
