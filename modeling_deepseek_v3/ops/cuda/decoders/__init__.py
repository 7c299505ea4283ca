# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"
"""All that a product's loop asks of a matrix. Each question goes to the matrix's decoder when the kernel compiles.

A loop speaks of outputs and inputs. A decoder speaks of the stored rows and columns, which a transpose swaps.
"""

import triton
import triton.language as tl

from . import coded, floats, transposed
from .floats import FloatMatrix
from .packed import PackedMatrix

# A kernel's argument. In a bank, each tensor is a table with an address for each group, and 0 for an absent one.
Matrix = FloatMatrix | PackedMatrix


@triton.jit
def locate(matrix, group):
    """Pointers to the parts of a bank's group, or with None, to those of a single matrix."""
    if matrix.decoder == "floats":
        parts = floats.locate(matrix, group)
    elif group is None:
        parts = matrix.parts
    else:
        layout: tl.constexpr = matrix.layout.value
        parts = (floats.look_up(matrix.data, group, layout.elements[0], layout.alignment),)
        for part in tl.static_range(1, len(matrix.parts)):
            parts += (floats.look_up(matrix.parts[part], group, layout.elements[part], 1),)
    return parts


@triton.jit
def decode_rows(matrix, parts, first, start, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, RUN: tl.constexpr):
    """FP32 (OUTPUTS, INPUTS), but for the factors that `scale_runs` applies. It is finite past the matrix's edge."""
    if matrix.decoder == "floats":
        values = floats.decode_rows(matrix, parts, first, start, OUTPUTS, INPUTS, RUN)
    else:
        values = _unpack(matrix, parts, first, matrix.outputs, start, matrix.inputs, OUTPUTS, INPUTS)
    return values


@triton.jit
def scale_runs(matrix, parts, sums, first, start, RUN: tl.constexpr):
    """Completes sums over RUN inputs of `decode_rows`. A scale that a whole run shares costs one product that way."""
    if matrix.decoder == "floats":
        sums = floats.scale_runs(matrix, parts, sums, first, start, RUN)
    return sums


@triton.jit
def decode_tile(
    matrix, parts, first, last, start, stop, dtype: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, IS_WHOLE: tl.constexpr, SHARES_SCALE: tl.constexpr,
):  # fmt: skip
    """(INPUTS, OUTPUTS) of the window first:last by start:stop. With SHARES_SCALE, `tile_scale` is left to apply."""
    if matrix.decoder == "floats":
        values = floats.decode_tile(
            matrix, parts, first, last, start, stop, dtype, OUTPUTS, INPUTS, IS_WHOLE, SHARES_SCALE
        )
    elif matrix.is_transposed:
        values = _unpack(matrix, parts, start, stop, first, last, INPUTS, OUTPUTS).to(dtype)
    else:
        values = tl.trans(_unpack(matrix, parts, first, last, start, stop, OUTPUTS, INPUTS).to(dtype))
    return values


@triton.jit
def tile_scale(matrix, parts, first, start):
    return floats.load_scales(matrix, parts[1], first, start, None)


@triton.jit
def _unpack(matrix, parts, row, row_end, column, column_end, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """FP32 (ROWS, COLUMNS) from a corner whose column is a multiple of COLUMNS. `column_end` ends the matrix."""
    layout: tl.constexpr = matrix.layout.value
    if matrix.decoder == "coded":
        values = coded.decode(parts, matrix.strides, row, row_end, column, column_end, layout, ROWS, COLUMNS)
    else:
        values = transposed.decode(parts, matrix.strides, row, row_end, column, column_end, layout, ROWS, COLUMNS)
    return values
