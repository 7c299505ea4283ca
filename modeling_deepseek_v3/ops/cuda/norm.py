# mypy: allow-untyped-defs
"""RMS normalization, with the residual sum in the same pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .device import launch, packed, padded
from .projections import check_input


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return _normalize(x, None, None, gain, eps)


def add_rms_norm(x: Tensor, residual: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x, residual = torch.broadcast_tensors(x, residual)
    total = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    return total, _normalize(x, residual.contiguous(), total, gain, eps)


def _normalize(x: Tensor, residual: Tensor | None, total: Tensor | None, gain: Tensor, eps: float) -> Tensor:
    width = len(gain)
    check_input(x, width, gain)
    rows, out = packed(x.reshape(-1, width)), (x if total is None else total).new_empty(x.shape)
    arguments = rows, residual, total, packed(gain), out, float(eps), width, rows.stride(0)
    launch(_rms_norm, (len(rows),), *arguments, WIDTH=padded(width), num_warps=8 if width > 2048 else 4)
    return out


@triton.jit
def _rms_norm(x, residual, total, gain, out, eps, width, x_stride, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    inside = columns < width
    gains = tl.load(gain + columns, inside, 0.0).to(tl.float32)
    values = tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + row * width + columns, inside, 0.0).to(tl.float32)
        rounded = values.to(total.dtype.element_ty)
        tl.store(total + row * width + columns, rounded, inside)
        values = rounded.to(tl.float32)
    tl.store(out + row * width + columns, values * tl.rsqrt(tl.sum(values * values, 0) / width + eps) * gains, inside)
