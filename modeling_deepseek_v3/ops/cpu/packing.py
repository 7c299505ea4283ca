"""Activations as the product loops read them: once for all the rows of a matrix, in the order its codes come out."""

from dataclasses import dataclass
from functools import cache, cached_property, reduce
from itertools import chain
from operator import add
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from .decoder import LEAST_SPAN, Columns, Decoder
from .language import Integer, Value, ceil_div, item, loop, minimum, round_up, when, write
from .launch import Kernel, reserve
from .permutes import Bytes, padded
from .target import CACHE_LINE, LANES, VECTOR_BYTES
from .vectors import clear, copy, filled, load, multiply_add, totals

_ROWS_PER_TASK = 32

Form = TypeVar("Form")


class Rows(NamedTuple):
    """A matrix of activations in memory."""

    address: int
    dtype: torch.dtype
    length: int
    stride: int  # in bytes


@dataclass(frozen=True, eq=False)
class Packing:
    """A packed row is whole spans, filled up with zeros, and then the FP32 sums of each span's groups, if any."""

    operand: torch.dtype
    runs: tuple[tuple[Columns, ...], ...]  # of a span, as `Decoder.order` gives them
    group: int  # 0 for no sums

    @cached_property
    def order(self) -> Columns:
        return tuple(chain(*chain(*self.runs)))

    @property
    def span_bytes(self) -> int:
        return len(self.order) * self.operand.itemsize

    @property
    def sums_bytes(self) -> int:
        return 4 * round_up(len(self.order) // self.group, LANES) if self.group else 0

    def spans(self, width: Any) -> Any:
        return ceil_div(width, len(self.order))

    def sums(self, row: Value, span: Value, width: Value) -> Value:
        return row + self.spans(width) * self.span_bytes + span * self.sums_bytes

    def start(self, span: Value, run: int) -> Value:
        """What a run's total begins as."""
        return filled(0)

    def multiply_add(self, levels: Value, activations: Value, total: Value) -> Value:
        return multiply_add(self.operand, levels, activations, total)

    def factors(self, span: Value, run: int, total: Value, scales: Value) -> tuple[Value, Value]:
        """Two vectors whose product is what a run adds."""
        return total, scales

    def apply(self, x: Rows, width: int, purpose: str) -> tuple[int, int]:
        """The address and the stride of the packed rows, in the memory for that purpose."""
        stride = self.spans(width) * (self.span_bytes + self.sums_bytes) + CACHE_LINE
        packed, tasks = reserve(purpose, x.length * stride), ceil_div(x.length, _ROWS_PER_TASK)
        _pack(tasks, 0, x.address, x.stride, x.length, width, packed, stride, dtype=x.dtype, packing=self)
        return packed, stride


_packing = cache(Packing)


@cache
def packing_for(decoder: Decoder, dtype: torch.dtype, is_across: bool) -> Packing:
    """Equal packings are one object. A sum across a matrix's rows takes its activations as they are."""
    operand = decoder.operand(dtype)
    if is_across:
        return _packing(operand, ((tuple(range(LEAST_SPAN)),),), 0)
    runs = tuple(map(tuple, decoder.order(operand, decoder.group)))
    return _packing(operand, runs, decoder.group if decoder.has_offsets else 0)


@dataclass(frozen=True)
class Tokens(Generic[Form]):
    """Packed rows, chosen by an array of indices."""

    packing: Form
    width: Value
    data: Value
    stride: Value
    indices: Value
    count: Value

    def row(self, index: Integer) -> Value:
        return self.data + item(self.indices, index) * self.stride


@Kernel
def _pack(
    task: Value, _: Value, x: Value, x_stride: Value, count: Value, width: Value, packed: Value, stride: Value,
    *, dtype: torch.dtype, packing: Packing,
) -> None:  # fmt: skip
    first, spans, size = task * _ROWS_PER_TASK, packing.spans(width), packing.span_bytes
    for row in loop(first, minimum(first + _ROWS_PER_TASK, count)):
        target = packed + row * stride
        with when(width % len(packing.order) > 0):
            clear(target + (spans - 1) * size, size // 4)
        copy(dtype, x + row * x_stride, packing.operand, target, width)
        for span in loop(0, spans):
            if packing.group:
                write(packing.sums(target, span, width), _group_sums(packing, target + span * size))
            if list(packing.order) != sorted(packing.order):
                _reorder(packing, target + span * size)


def _group_sums(packing: Packing, span: Value) -> Value:
    operand, count = packing.operand, packing.group // LANES
    vectors = [load(operand, span + offset) for offset in range(0, packing.span_bytes, LANES * operand.itemsize)]
    return padded(totals([reduce(add, vectors[first : first + count]) for first in range(0, len(vectors), count)]))


def _reorder(packing: Packing, span: Value) -> None:
    size, source = packing.operand.itemsize, Bytes(span, packing.span_bytes)
    starts, count = [column * size for column in packing.order], VECTOR_BYTES // size
    vectors = [source.pick(starts[first : first + count], size) for first in range(0, len(starts), count)]
    for index, vector in enumerate(vectors):
        write(span + index * VECTOR_BYTES, vector)
