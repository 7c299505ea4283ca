# mypy: allow-untyped-defs
"""Rows times a matrix, or times the matrix of each row's group: one kernel for single rows and one for tiles."""

from math import gcd
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .activations import QUANTIZED_WIDTH, Rows
from .device import Gpu, cdiv, gpu_of, launch, padded
from .matrices import Matrix, decode, load, load_elements, load_scales, locate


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
        IN_ONE_BLOCK=matrix.block[0] % tiles.outputs == matrix.block[1] % tiles.inputs == 0,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        maxnreg=tiles.registers,
    )


def multiply_rows(
    x: Tensor, matrix: Matrix, out: Tensor, groups: Groups | None, add: float | None = None, up: Matrix | None = None
) -> None:
    """`multiply` without tensor cores. With `up`, it gives silu(x matrixᵀ) × x upᵀ."""
    # Many small programs, each asking for all its bytes at once, keep the memory busy even for a small matrix.
    inputs = min(padded(matrix.inputs), 2048)
    outputs = gcd(8192 // inputs, matrix.block[0], (up or matrix).block[0])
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
        RUN=gcd(8, inputs, matrix.block[1], (up or matrix).block[1]),
    )


def choose_tiles(gpu: Gpu, x_itemsize: int, matrix: Matrix, rows: int, groups: int) -> Tiles:
    """For `groups` products of about `rows` rows each."""
    if x_itemsize == 4:  # exactness is the point of FP32, and each product takes three passes
        tiles = Tiles(16 if rows <= 16 else 32, 64, 32, 4, 3)
    elif x_itemsize == 1:  # on Hopper three programs share a processor: one rescales while the others multiply
        tiles = Tiles(64, 128, QUANTIZED_WIDTH, 4, 3, 168 if gpu.capability == 90 else None)
    elif rows > 64:
        tiles = Tiles(128, 128, 64, 8, 3)
    else:  # bound by memory: narrow the tiles until every processor has some, and keep many loads in flight
        height, width = 16 if rows <= 12 else 32, 128
        while width > 32 and groups * cdiv(rows, height) * cdiv(matrix.outputs, width) < 2 * gpu.processors:
            width //= 2
        tiles = Tiles(height, width, 128 if matrix.itemsize == 1 else 64, 4, 4 if width == 128 else 6)
    if x_itemsize > 1:  # an adapter is narrow on one side
        outputs, inputs = min(tiles.outputs, padded(matrix.outputs, 16)), min(tiles.inputs, padded(matrix.inputs, 32))
        tiles = tiles._replace(outputs=outputs, inputs=inputs)
    stage = tiles.inputs * (tiles.rows * x_itemsize + tiles.outputs * matrix.itemsize)
    return tiles._replace(stages=min(tiles.stages, gpu.shared_memory // stage - 1))


@triton.jit
def _store(out, values, add, mask):
    if add is not None:
        values = values * add + tl.load(out, mask).to(tl.float32)
    tl.store(out, values, mask)


@triton.jit
def _row_product(x, matrix, group, first, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, RUN: tl.constexpr):
    if group is None:
        data, scale = matrix.data, matrix.scale
    else:
        data, scale = locate(matrix, group)
    outputs = first + tl.arange(0, OUTPUTS)[:, None]
    total = tl.zeros((OUTPUTS, INPUTS // RUN), tl.float32)
    for start in range(0, matrix.inputs, INPUTS):
        # A thread takes the same run of inputs from x and from each row, so nothing passes through shared memory.
        inputs = tl.max_contiguous(start + tl.arange(0, INPUTS), RUN)[None, :]
        inside = inputs < matrix.inputs
        codes = load_elements(matrix, data, outputs, inputs, inside & (outputs < matrix.outputs))
        terms = decode(codes, tl.float32) * load(x + inputs, inside).to(tl.float32)
        sums = tl.sum(tl.reshape(terms, (OUTPUTS, INPUTS // RUN, RUN)), 2)
        if matrix.scale is not None:
            runs = start + RUN * tl.arange(0, INPUTS // RUN)[None, :]
            sums *= load_scales(matrix, scale, first, runs, runs < matrix.inputs)
        total += sums
    return tl.sum(total, 1)


@triton.jit(do_not_specialize=["groups", "repeats"])
def _multiply_rows(
    out, x, matrix, up, indices, groups, add, x_stride, repeats,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    first, row = tl.program_id(0) * OUTPUTS, tl.program_id(1).to(tl.int64)
    group = None
    if indices is not None:
        group = tl.load(indices + row)
        if tl.load(matrix.data + group, (group >= 0) & (group < groups), 0) == 0:
            return
    x += (tl.program_id(1) // repeats).to(tl.int64) * x_stride
    values = _row_product(x, matrix, group, first, OUTPUTS, INPUTS, RUN)
    if up is not None:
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
    x, x_scales, scale_stride, matrix, data, scale, first, last, start, stop,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, IS_WHOLE: tl.constexpr, IN_ONE_BLOCK: tl.constexpr,
):  # fmt: skip
    """The rows that `x` points to, times the window of a matrix from output `first` and over inputs start:stop."""
    outputs = first + tl.arange(0, OUTPUTS)[None, :]
    total = tl.zeros((x.shape[0], OUTPUTS), tl.float32)
    for offset in range(0, stop - start, INPUTS):
        steps = offset + tl.arange(0, INPUTS)
        inputs, inside = (start + steps)[:, None], steps < stop - start
        mask = None if IS_WHOLE else inside[:, None] & (outputs < last)
        values = load(x[:, None] + steps[None, :], None if IS_WHOLE else inside[None, :])
        codes = load_elements(matrix, data, outputs, inputs, mask)
        if matrix.scale is None:
            total = dot(values, codes.to(values.dtype), total)
        elif IN_ONE_BLOCK:  # each block is summed apart, since FP8 tensor cores keep too few bits for a long sum
            factor = load_scales(matrix, scale, first, start + offset, None)
            if x_scales is not None:
                factor *= tl.load(x_scales + offset // INPUTS * scale_stride)[:, None]
            total += dot(values, decode(codes, values.dtype), tl.zeros_like(total)) * factor
        else:
            weights = decode(codes, tl.float32) * load_scales(matrix, scale, outputs, inputs, mask)
            total = dot(values, weights.to(values.dtype), total)
    return total


@triton.jit(do_not_specialize=["row_count", "groups", "scale_stride", "repeats"])
def _multiply_tiles(
    out, x, x_scales, matrix, bounds, order, add, row_count, groups, x_stride, scale_stride, repeats,
    GROUPS: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    IS_WHOLE: tl.constexpr, IN_ONE_BLOCK: tl.constexpr,
):  # fmt: skip
    # Programs that run together cover a patch eight tiles high, and so share their operands in the L2 cache.
    across = tl.cdiv(matrix.outputs, OUTPUTS)
    tile, column = tl.swizzle2d(
        tl.program_id(0) // across, tl.program_id(0) % across, tl.num_programs(0) // across, across, 8
    )
    if bounds is None:
        data, scale = matrix.data, matrix.scale
        first_row, last_row = tile * ROWS, row_count
    else:
        every = tl.arange(0, GROUPS)
        sizes = tl.load(bounds + every + 1, every < groups, 0) - tl.load(bounds + every, every < groups, 0)
        tiles = tl.cdiv(sizes.to(tl.int32), ROWS)
        is_before = tl.cumsum(tiles, 0) <= tile
        group = tl.sum(is_before.to(tl.int32), 0)
        if tl.load(matrix.data + group, group < groups, 0) == 0:
            return
        data, scale = locate(matrix, group)
        first_row = tl.load(bounds + group).to(tl.int32) + (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * ROWS
        last_row = tl.load(bounds + group + 1).to(tl.int32)

    places = first_row + tl.arange(0, ROWS)
    rows = tl.minimum(places, last_row - 1)  # repeating the last row spares the loop a mask
    if order is not None:
        rows = tl.load(order + rows)
    sources, first = rows // repeats, column * OUTPUTS
    total = tile_product(
        x + sources.to(tl.int64) * x_stride, None if x_scales is None else x_scales + sources, scale_stride,
        matrix, data, scale, first, matrix.outputs, 0, matrix.inputs, OUTPUTS, INPUTS, IS_WHOLE, IN_ONE_BLOCK,
    )  # fmt: skip
    outputs = first + tl.arange(0, OUTPUTS)[None, :]
    mask = (places < last_row)[:, None] & (outputs < matrix.outputs)
    _store(out + rows.to(tl.int64)[:, None] * matrix.outputs + outputs, total, add, mask)
