"""Projections and the SwiGLU feed-forward, of one weight or of a group's weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from ..operands import SwiGLU, Weight
from .activations import QUANTIZED_WIDTH, Rows, activate, quantize_rows
from .decoders import FloatMatrix, Matrix
from .dequantization import as_plain
from .device import gpu_of, packed
from .matrices import can_decode, matrix_of, rounds_to_powers_of_two
from .products import Groups, is_row_by_row, multiply, multiply_rows, row_tile

# Up to this many rows a matrix, reading it takes longer than multiplying, and activations keep their precision.
FEW_ROWS = 64


class Projection(NamedTuple):
    """A `Weight`, or one for each group. Groups whose weights differ in kind are in different banks."""

    matrices: Sequence[Matrix]
    adapters: Sequence[tuple[Matrix, Matrix, float]]  # a, b and scaling
    ue8m0: bool


def linear(x: Tensor, weight: Weight) -> Tensor:
    if not (weight.format.is_packed and can_decode([weight])):  # cuBLAS
        return reference.linear(x, as_plain(weight, x.dtype))
    rows, projection = _rows(x, weight), _projection(weight)
    out = _project(rows, _input(rows, [projection], len(rows), None), projection, len(rows), None)
    if weight.bias is not None:
        out += weight.bias
    return out.view(*x.shape[:-1], out.shape[1])


def swiglu(x: Tensor, weights: SwiGLU) -> Tensor:
    rows = _rows(x, weights.gate)
    if not can_decode(weights) or (len(rows) > 1 and not all(weight.format.is_packed for weight in weights)):
        return reference.swiglu(x, weights, linear)
    out = feed_forward(rows, [_projection(weight) for weight in weights], len(rows), None)
    return out.view(*x.shape[:-1], out.shape[1])


def feed_forward(x: Tensor, projections: Sequence[Projection], rows: int, groups: Groups | None) -> Tensor:
    """`rows` outputs of SwiGLU, with rows and groups as in `multiply`."""
    gate, up, down = projections
    if (
        is_row_by_row(rows, groups)
        and len(gate.matrices) == len(up.matrices) == 1
        and not (gate.adapters or up.adapters)
        and row_tile(gpu_of(x), gate.matrices[0], rows) == row_tile(gpu_of(x), up.matrices[0], rows)
    ):
        hidden = x.new_empty(rows, gate.matrices[0].outputs)
        multiply_rows(x, gate.matrices[0], hidden, groups, up=up.matrices[0])
        return _project(hidden, Rows(hidden), down, rows, groups)

    shared = _input(x, [gate, up], rows, groups)
    hidden, factor = _project(x, shared, gate, rows, groups), _project(x, shared, up, rows, groups)
    if _quantizes(x, down, rows, groups) and not down.adapters:
        return _project(hidden, quantize_rows(hidden, down.ue8m0, factor), down, rows, groups)
    hidden = activate(hidden, factor)
    return _project(hidden, _input(hidden, [down], rows, groups), down, rows, groups)


def _rows(x: Tensor, weight: Weight) -> Tensor:
    check_input(x, weight.shape[1], weight.data)
    return packed(x.reshape(-1, x.shape[-1]))


def check_input(x: Tensor, width: int, weight: Tensor) -> None:
    """A kernel would read out of bounds where PyTorch raises."""
    if x.shape[-1] != width or x.device != weight.device:
        raise ValueError(f"Input of width {x.shape[-1]} on {x.device}, for weights of width {width} on {weight.device}")


def _projection(weight: Weight) -> Projection:
    adapters = [(matrix_of(Weight(a)), matrix_of(Weight(b)), scaling) for a, b, scaling, _ in weight.adapters]
    return Projection([matrix_of(weight)], adapters, rounds_to_powers_of_two(weight))


def _quantizes(x: Tensor, projection: Projection, rows: int, groups: Groups | None) -> bool:
    # Some experts get twice the mean load.
    is_many = rows > FEW_ROWS if groups is None else 2 * rows > FEW_ROWS * groups.size
    return (
        is_many
        and not is_row_by_row(rows, groups)
        and x.element_size() == 2
        and gpu_of(x).has_fp8
        and all(map(_takes_fp8, projection.matrices))
    )


def _takes_fp8(matrix: Matrix) -> bool:
    return isinstance(matrix, FloatMatrix) and matrix.scale is not None and matrix.block == (QUANTIZED_WIDTH,) * 2


def _input(x: Tensor, projections: Sequence[Projection], rows: int, groups: Groups | None) -> Rows:
    if all(_quantizes(x, projection, rows, groups) for projection in projections):
        return quantize_rows(x, projections[0].ue8m0)
    return Rows(x)


def _project(x: Tensor, prepared: Rows, projection: Projection, rows: int, groups: Groups | None) -> Tensor:
    """The matrices take x as `prepared`, and adapters take it as it is."""
    first = projection.matrices[0]
    if groups is None and isinstance(first, FloatMatrix) and suits_cublas(prepared, first):
        out = scaled_mm(prepared, first, x.dtype)
    else:
        out = x.new_empty(rows, first.outputs)
        for matrix in projection.matrices:
            multiply(prepared, matrix, out, groups)
    for a, b, scaling in projection.adapters:
        narrow = x.new_empty(rows, a.outputs)
        multiply(Rows(x), a, narrow, groups)
        multiply(Rows(narrow), b, out, groups, add=float(scaling))
    return out


def suits_cublas(x: Rows, matrix: FloatMatrix) -> bool:
    """Whether PyTorch's block-scaled product takes these as they lie. It needs Hopper and CUDA 12.9."""
    return (
        x.scales is not None
        and matrix.scale is not None
        and gpu_of(x.values).capability == 90
        and tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)
        and len(x.values) % 4 == matrix.outputs % 128 == matrix.inputs % 512 == 0
        and all(tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 for tensor in (matrix.data, matrix.scale))
    )


def scaled_mm(x: Rows, matrix: FloatMatrix, dtype: torch.dtype) -> Tensor:
    assert x.scales is not None and matrix.scale is not None
    rows, blocks = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
    return F.scaled_mm(x.values, matrix.data.T, x.scales, rows, matrix.scale.T, blocks, output_dtype=dtype)
