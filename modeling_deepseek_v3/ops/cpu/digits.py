"""A format's levels as bytes, and the orders in which these come out cheapest."""

from functools import cache
from itertools import chain
from typing import NamedTuple

import torch

from .decoder import Columns, Decoder
from .dots import PER_LANE, needs_sign
from .target import LANES

BLOCK = 32  # so many rounded activations share a scale


class Digits(NamedTuple):
    """level = (byte - bias) × unit"""

    bias: int
    unit: float
    is_signed: bool
    table: tuple[int, ...] | None  # the byte for each code, or else
    flipped: int  # the bits in which the two differ


@cache
def digits_of(decoder: Decoder) -> Digits:
    code, levels = decoder.coding.code, decoder.coding.levels
    if levels:
        unit = 1.0 if all(level == int(level) for level in levels) else 0.5
        table = [int((level - min(levels)) / unit) for level in levels]
        bias, largest = int(-min(levels) / unit), max(table)
    else:
        unit, table, largest = 1.0, [], 2**decoder.code_bits - 1
        bias = 128 if code.kind == "int8" else code.bias
    shift = 128 * needs_sign(largest)
    flipped = shift ^ (128 * (code.kind == "int8"))
    return Digits(bias - shift, unit, shift > 0, tuple(byte ^ shift for byte in table) or None, flipped)


def step_of(decoder: Decoder) -> int:
    """So many columns have one scale, both in the weights and in rounded activations."""
    return min(decoder.group, BLOCK)


@cache
def quads_of(decoder: Decoder) -> list[Columns]:
    """The span's columns by fours, whose codes lie in one word at the same bits of its bytes. None leaves its step."""

    def place(column: int) -> tuple[int, ...]:
        lowest = decoder.fields(decoder.coding.code, column)[0]
        return column // step_of(decoder), lowest.start, lowest.bit // 32, lowest.bit % 8, lowest.bit

    ordered = sorted(range(decoder.span), key=place)
    return [tuple(ordered[first : first + PER_LANE]) for first in range(0, decoder.span, PER_LANE)]


def runs_of(decoder: Decoder) -> list[list[Columns]]:
    """As `Decoder.order`, for vectors of bytes. AVX-512 moves words freely, so there a whole span is one run."""
    if LANES < 16:
        return decoder.order(torch.int8, step_of(decoder))
    quads = quads_of(decoder)
    count = len(quads) // LANES
    return [[tuple(chain(*quads[first::count])) for first in range(count)]]
