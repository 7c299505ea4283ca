# mypy: allow-untyped-defs
"""The decoder of AWQ and GPTQ, whose tensors have the matrix's rows along their last axis."""

from dataclasses import dataclass
from math import gcd

import triton
import triton.language as tl

from ....formats.transposed import AWQ_PLACES, Awq, Gptq
from .packed import WIDEST_STEP, Packing, code_rows, halve, multiple_of, named_groups, spread, steps_of, to_float


@dataclass(frozen=True)
class _Plan:
    group: int
    packs_rows: bool  # a word of codes holds eight rows; else eight columns
    shifts: tuple[int, ...]  # what the bits of a number's place among its eight add to its shift, the highest first
    zero_bias: int
    has_groups: bool


def packing_of(format: Awq | Gptq) -> Packing:
    if isinstance(format, Awq):
        plan = _Plan(format.group, True, tuple(4 * AWQ_PLACES[place] for place in (4, 2, 1)), 0, False)
    else:
        plan = _Plan(format.group, False, (16, 8, 4), format.zero_bias, format.has_groups and format.group > 0)
    step = 1 if plan.has_groups else gcd(WIDEST_STEP, format.group)
    return Packing("transposed", plan, part_count=3 + plan.has_groups, step=step, span=8, is_by_columns=True)


@triton.jit
def decode(parts, strides, row, row_end, column, column_end, layout: tl.constexpr, ROWS: tl.constexpr,
           COLUMNS: tl.constexpr):  # fmt: skip
    """`row` and `row_end` are multiples of eight."""
    plan: tl.constexpr = layout.packing.coding
    rows = row + tl.arange(0, ROWS)[:, None]
    if plan.packs_rows:
        columns, words = column + tl.arange(0, COLUMNS)[:, None], row // 8 + tl.arange(0, ROWS // 8)[None, :]
        # To the end of a granule, which is inside the matrix, so that a wide load has one mask.
        inside = (columns < column_end) & (words < tl.cdiv(row_end, layout.granule) * (layout.granule // 8))
        codes = tl.trans(_nibbles(tl.load(code_rows(parts, strides, columns, layout) + words, inside, 0), plan))
    else:
        words = column // 8 + tl.arange(0, COLUMNS // 8)[None, :]
        inside = (words < column_end // 8) & (rows < multiple_of(row_end, 8))
        codes = _nibbles(tl.load(code_rows(parts, strides, words, layout) + rows, inside, 0), plan)

    steps = steps_of(column, COLUMNS, layout.packing.step)
    if plan.has_groups:
        groups = named_groups(parts[3], steps, column_end, plan.group)
    else:
        groups = steps // plan.group if plan.group > 0 else tl.zeros_like(steps)
    present = (rows < row_end) & (steps < column_end)
    scales = tl.load(parts[1] + groups * strides[1] + rows, present, 0.0).to(tl.float32)
    shifts = (rows >> 2 & 1) * plan.shifts[0] + (rows >> 1 & 1) * plan.shifts[1] + (rows & 1) * plan.shifts[2]
    zeros = (tl.load(parts[2] + groups * strides[2] + rows // 8, present, 0) >> shifts) + plan.zero_bias & 15
    return (to_float(codes, 0) - spread(to_float(zeros, 0), ROWS, COLUMNS)) * spread(scales, ROWS, COLUMNS)


@triton.jit
def _nibbles(words, plan: tl.constexpr):
    return halve(halve(halve(words, plan.shifts[0]), plan.shifts[1]), plan.shifts[2]) & 15
