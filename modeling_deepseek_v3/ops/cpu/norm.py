"""Residual sums and RMS normalization, alone or together."""

import torch
from torch import Tensor

from .. import reference
from ..operands import FLOATS
from .language import F32, Real, Value, Variable, call, ceil_div, loop, minimum, when
from .launch import Kernel
from .matrices import is_plain
from .vectors import filled, fma, load, store, strips, total

_ROWS_PER_TASK = 16


def add(x: Tensor, other: Tensor) -> Tensor:
    if not (x.is_contiguous() and is_plain(other, x.dtype, x.shape)):
        return reference.add(x, other)
    out = torch.empty_like(x)
    _add(1, 0, x.data_ptr(), other.data_ptr(), out.data_ptr(), x.numel(), dtype=x.dtype)
    return out


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    if not _fits(x, gain):
        return reference.rms_norm(x, gain, eps)
    x = x.contiguous()
    return _launch(x, 0, x.data_ptr(), gain, eps)


def add_rms_norm(x: Tensor, residual: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    if not (_fits(x, gain) and residual.is_cpu and residual.dtype == x.dtype and residual.shape == x.shape):
        return reference.add_rms_norm(x, residual, gain, eps)
    x, residual = x.contiguous(), residual.contiguous()
    summed = torch.empty_like(x)
    return summed, _launch(x, residual.data_ptr(), summed.data_ptr(), gain, eps)


def _fits(x: Tensor, gain: Tensor) -> bool:
    return gain.is_cpu and gain.dtype in FLOATS and gain.shape == x.shape[-1:] and gain.is_contiguous()


def _launch(x: Tensor, residual: int, summed: int, gain: Tensor, eps: float) -> Tensor:
    out, width = torch.empty_like(x), x.shape[-1]
    rows = x.numel() // width
    _normalize(
        ceil_div(rows, _ROWS_PER_TASK), 0, x.data_ptr(), residual, summed, gain.data_ptr(), out.data_ptr(), rows, width,
        eps, dtype=x.dtype, gain_dtype=gain.dtype,
    )  # fmt: skip
    return out


@Kernel
def _add(_: Value, __: Value, x: Value, other: Value, out: Value, length: Value, *, dtype: torch.dtype) -> None:
    for offset, count in strips(length):
        at = offset * dtype.itemsize
        store(dtype, out + at, load(dtype, x + at, count) + load(dtype, other + at, count), count)


@Kernel
def _normalize(
    task: Value, _: Value, x: Value, residual: Value, summed: Value, gain: Value, out: Value, rows: Value, width: Value,
    eps: Real, *, dtype: torch.dtype, gain_dtype: torch.dtype,
) -> None:  # fmt: skip
    """Without a `residual`, `summed` is `x`."""
    for row in loop(task * _ROWS_PER_TASK, minimum((task + 1) * _ROWS_PER_TASK, rows)):
        squares = Variable(filled(0))
        for offset, count in strips(width):
            at = (row * width + offset) * dtype.itemsize
            with when(residual > 0):
                store(dtype, summed + at, load(dtype, x + at, count) + load(dtype, residual + at, count), count)
            value = load(dtype, summed + at, count)
            squares.set(fma(value, value, squares))
        factor = 1 / call("llvm.sqrt.f32", F32, total(squares) / width.cast("sitofp", F32) + eps)
        for offset, count in strips(width):
            at = (row * width + offset) * dtype.itemsize
            gains = load(gain_dtype, gain + offset * gain_dtype.itemsize, count)
            store(dtype, out + at, load(dtype, summed + at, count) * factor * gains, count)
