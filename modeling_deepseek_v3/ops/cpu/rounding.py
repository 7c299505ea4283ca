"""Activations as bytes, with a scale for each block of 32, in the layouts that the two product loops read."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache, reduce
from itertools import chain
from operator import add
from typing import Any

import torch

from .decoder import LEAST_SPAN, Columns, Decoder
from .digits import BLOCK, digits_of, quads_of, runs_of, step_of
from .dots import PER_LANE, WORDS, add_dots
from .language import (
    F32,
    I8,
    I32,
    Value,
    call,
    ceil_div,
    constant,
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
from .packing import Rows
from .permutes import joined, padded
from .target import CACHE_LINE, HAS_BYTE_DOTS, LANES, VECTOR_BYTES
from .vectors import VECTOR, clear, copy, load, totals

_ROWS_PER_TASK = 16
_LEAST_LARGEST = 1e-30  # keeps a scale's inverse finite


@dataclass(frozen=True, eq=False)
class Rounding(ABC):
    """A rounded row is whole spans, filled up with zeros. Each has its bytes in `order`, and then other numbers."""

    order: Columns
    bias: int  # of the weights' digits. A product starts at minus this times the sum of its activations' bytes.

    @property
    @abstractmethod
    def span_bytes(self) -> int: ...

    @abstractmethod
    def write_numbers(self, span: Value, codes: list[Value], scales: Value) -> None:
        """From the activations as integers, in their own order, and their blocks' scales."""

    def spans(self, width: Any) -> Any:
        return ceil_div(width, len(self.order))

    def apply(self, x: Rows, width: int, purpose: str) -> tuple[int, int]:
        """The address and the stride of the rounded rows, in the memory for that purpose."""
        stride, tasks = self.spans(width) * self.span_bytes + CACHE_LINE, ceil_div(x.length, _ROWS_PER_TASK)
        rounded, scratch = reserve(purpose, x.length * stride), 4 * len(self.order)
        _round(tasks, scratch, x.address, x.stride, x.length, width, rounded, stride, dtype=x.dtype, rounding=self)
        return rounded, stride


@dataclass(frozen=True, eq=False)
class PanelRounding(Rounding):
    """Three arrays follow the bytes, with an entry for each step: its scale, its start, and the sum of its values."""

    step: int

    SCALES, STARTS, SUMS = range(3)

    @property
    def steps(self) -> int:
        return len(self.order) // self.step

    @property
    def span_bytes(self) -> int:
        return len(self.order) + 3 * 4 * self.steps

    def number(self, span: Value, array: int, step: Any) -> Value:
        return span + len(self.order) + (array * self.steps + step) * 4

    def write_numbers(self, span: Value, codes: list[Value], scales: Value) -> None:
        sums, scales = _by_step(codes, scales, self.step)
        write(self.number(span, self.SCALES, 0), scales)
        write(self.number(span, self.STARTS, 0), sums * -self.bias)
        write(self.number(span, self.SUMS, 0), sums.cast("sitofp", F32) * scales)


@dataclass(frozen=True, eq=False)
class StreamRounding(Rounding):
    """For each run follow its lanes' scales and starts, and then the sums of the groups' values, if any.

    It has the methods of `Packing`.
    """

    runs: tuple[tuple[Columns, ...], ...]
    group: int  # 0 for no sums
    is_signed: bool  # the weights' digits

    operand = torch.int8

    @property
    def span_bytes(self) -> int:
        return self._place(len(self.runs)) + (4 * round_up(len(self.order) // self.group, LANES) if self.group else 0)

    def sums(self, row: Value, span: Value, width: Value) -> Value:
        return row + span * self.span_bytes + self._place(len(self.runs))

    def start(self, span: Value, run: int) -> Value:
        return read(span + self._place(run) + VECTOR_BYTES, WORDS) if self.bias else Value(WORDS(None))

    def multiply_add(self, levels: Value, activations: Value, total: Value) -> Value:
        return add_dots(total, levels, activations.view(I8, VECTOR_BYTES), self.is_signed)

    def factors(self, span: Value, run: int, total: Value, scales: Value) -> tuple[Value, Value]:
        return total.cast("sitofp", F32), scales * read(span + self._place(run), VECTOR)

    def write_numbers(self, span: Value, codes: list[Value], scales: Value) -> None:
        ones, places = constant(I8, [1] * VECTOR_BYTES), iter(range(0, len(self.order), VECTOR_BYTES))
        for index, run in enumerate(self.runs):
            write(span + self._place(index), shuffle(scales, scales, (first // BLOCK for first in run[0][::PER_LANE])))
            if self.bias:
                sums = Value(WORDS(None))
                for _ in run:
                    sums = self.multiply_add(ones, read(span + next(places), VECTOR), sums)
                write(span + self._place(index) + VECTOR_BYTES, sums * -self.bias)
        if self.group:
            sums, scales = _by_step(codes, scales, step := min(self.group, BLOCK))
            values, count = sums.cast("sitofp", F32) * scales, self.group // step
            parts = [shuffle(values, values, range(first, len(values), count)) for first in range(count)]
            write(span + self._place(len(self.runs)), padded(reduce(add, parts)))

    def _place(self, run: int) -> int:
        return len(self.order) + run * (2 if self.bias else 1) * VECTOR_BYTES


_for_panels, _for_streams = cache(PanelRounding), cache(StreamRounding)


def can_round(decoder: Decoder) -> bool:
    """Whether a stored row is small integers, or a table of such, that this processor multiplies as bytes.

    Those of AWQ and GPTQ are not: each of their columns has a scale of its own.
    """
    return HAS_BYTE_DOTS and decoder.coding.code.kind != "stored" and decoder.group > 1


def rounding_for(decoder: Decoder, by_panels: bool) -> Rounding:
    """Equal ones are one object."""
    digits = digits_of(decoder)
    if by_panels:
        return _for_panels(tuple(chain(*quads_of(decoder)))[:LEAST_SPAN], digits.bias, step_of(decoder))
    runs, group = tuple(map(tuple, runs_of(decoder))), decoder.group if decoder.has_offsets else 0
    return _for_streams(tuple(chain(*chain(*runs))), digits.bias, runs, group, digits.is_signed)


@Kernel
def _round(
    task: Value, scratch: Value, x: Value, x_stride: Value, count: Value, width: Value, rounded: Value, stride: Value,
    *, dtype: torch.dtype, rounding: Rounding,
) -> None:  # fmt: skip
    length = len(rounding.order)
    for row in loop(task * _ROWS_PER_TASK, minimum((task + 1) * _ROWS_PER_TASK, count)):
        for span in loop(0, rounding.spans(width)):
            source, rest = x + row * x_stride + span * (length * dtype.itemsize), width - span * length
            with when(rest < length):
                clear(scratch, length)
                copy(dtype, source, dtype, scratch, rest)
            source, target = where(rest < length, scratch, source), rounded + row * stride + span * rounding.span_bytes
            codes, scales = _to_integers([load(dtype, source + at * dtype.itemsize) for at in range(0, length, LANES)])
            whole = joined([code.cast("trunc", I8) for code in codes])
            write(target, shuffle(whole, whole, rounding.order))
            rounding.write_numbers(target, codes, scales)


def _to_integers(values: list[Value]) -> tuple[list[Value], Value]:
    """A block's largest magnitude becomes 127. One that is not finite spreads through its scale."""
    sizes = [value.view(I32) & 0x7FFFFFFF for value in values]  # as integers, where NaN is the largest
    largest = totals([reduce(maximum, block) for block in _batched(sizes, BLOCK)], maximum).view(F32)
    largest = maximum(largest, _LEAST_LARGEST)
    gains, codes = 127.0 / largest, []
    for index, value in enumerate(values):
        nearest = call(f"llvm.rint.v{LANES}f32", VECTOR, value * gains.lane(index * LANES // BLOCK))
        codes.append(where(nearest.equals(nearest), nearest, 0.0).cast("fptosi", I32))
    return codes, largest * (1 / 127)


def _by_step(codes: list[Value], scales: Value, step: int) -> tuple[Value, Value]:
    """The sum of each step's integers, and its scale."""
    sums = totals([reduce(add, own) for own in _batched(codes, step)])
    return sums, shuffle(scales, scales, (index * step // BLOCK for index in range(len(sums))))


def _batched(vectors: list[Value], columns: int) -> list[list[Value]]:
    return [vectors[first : first + columns // LANES] for first in range(0, len(vectors), columns // LANES)]
