"""Activations as bytes, with a scale for each block of 32."""

from dataclasses import dataclass
from functools import cache, reduce
from operator import add
from typing import Any

import torch

from .abreast import digits_of, joined, quads_of
from .decoder import LEAST_SPAN, Columns, Decoder
from .language import F32, I8, I32, Value, call, ceil_div, loop, maximum, minimum, shuffle, when, where, write
from .launch import Kernel, reserve
from .packing import Rows
from .target import LANES
from .vectors import VECTOR, clear, copy, load, spread, totals

BLOCK = 32
_ROWS_PER_TASK = 16
_LEAST_LARGEST = 1e-30  # keeps the scale's inverse finite


@dataclass(frozen=True, eq=False)
class Rounding:
    """A rounded row is runs of 128 columns. Each has its bytes, and then three arrays with an entry for each step.

    They hold its scale, the sum of its bytes times minus the format's `bias`, and the sum of its values.
    """

    order: Columns  # of a run
    step: int  # so many columns have one scale, both in the weights and here
    bias: int

    @property
    def steps(self) -> int:
        return LEAST_SPAN // self.step

    @property
    def run_bytes(self) -> int:
        return LEAST_SPAN + 3 * 4 * self.steps

    def run(self, row: Value, index: Value) -> Value:
        return row + index * self.run_bytes

    def number(self, run: Value, array: int, step: Any) -> Value:
        return run + LEAST_SPAN + (array * self.steps + step) * 4

    def apply(self, x: Rows, width: int, purpose: str) -> tuple[int, int]:
        """The address and the stride of the rounded rows, in the memory for that purpose."""
        stride = ceil_div(width, LEAST_SPAN) * self.run_bytes
        rounded, tasks = reserve(purpose, x.length * stride), ceil_div(x.length, _ROWS_PER_TASK)
        _round(
            tasks, LEAST_SPAN * 4, x.address, x.stride, x.length, width, rounded, stride, dtype=x.dtype, rounding=self
        )
        return rounded, stride


SCALES, STARTS, SUMS = range(3)
_rounding = cache(Rounding)


def rounding_for(decoder: Decoder) -> Rounding:
    """Equal ones are one object."""
    step = min(decoder.group, BLOCK)
    order = [column for quad in quads_of(decoder, step) for column in quad]
    return _rounding(tuple(order[:LEAST_SPAN]), step, digits_of(decoder).bias)


@Kernel
def _round(
    task: Value, scratch: Value, x: Value, x_stride: Value, count: Value, width: Value, rounded: Value, stride: Value,
    *, dtype: torch.dtype, rounding: Rounding,
) -> None:  # fmt: skip
    for row in loop(task * _ROWS_PER_TASK, minimum((task + 1) * _ROWS_PER_TASK, count)):
        for run in loop(0, ceil_div(width, LEAST_SPAN)):
            source, rest = x + row * x_stride + run * (LEAST_SPAN * dtype.itemsize), width - run * LEAST_SPAN
            with when(rest < LEAST_SPAN):
                clear(scratch, LEAST_SPAN)
                copy(dtype, source, dtype, scratch, rest)
            source = where(rest < LEAST_SPAN, scratch, source)
            values = [load(dtype, source + first * dtype.itemsize) for first in range(0, LEAST_SPAN, LANES)]
            _round_run(values, rounding, rounding.run(rounded + row * stride, run))


def _round_run(values: list[Value], rounding: Rounding, target: Value) -> None:
    sizes = [value.view(I32) & 0x7FFFFFFF for value in values]  # as integers, where NaN is the largest
    largest = totals([reduce(maximum, block) for block in _batched(sizes, BLOCK)], maximum).view(F32)
    largest = maximum(largest, _LEAST_LARGEST)
    gains, codes = 127.0 / largest, []
    for index, value in enumerate(values):
        nearest = call(f"llvm.rint.v{LANES}f32", VECTOR, value * spread(gains.lane(index * LANES // BLOCK)))
        codes.append(where(nearest.equals(nearest), nearest, 0.0).cast("fptosi", I32))
    sums = totals([reduce(add, step) for step in _batched(codes, rounding.step)])
    scales = shuffle(largest, largest, (first // BLOCK for first in range(0, LEAST_SPAN, rounding.step))) * (1 / 127)
    for array, numbers in {
        SCALES: scales,
        STARTS: sums * -rounding.bias,
        SUMS: sums.cast("sitofp", F32) * scales,
    }.items():
        write(rounding.number(target, array, 0), numbers)
    whole = joined([code.cast("trunc", I8) for code in codes])
    write(target, shuffle(whole, whole, rounding.order))


def _batched(vectors: list[Value], columns: int) -> list[list[Value]]:
    return [vectors[first : first + columns // LANES] for first in range(0, len(vectors), columns // LANES)]
