# mypy: allow-untyped-defs
"""The input of a product: SwiGLU's activation and 1×128 FP8 quantization, apart or in one pass."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats import fp8
from .device import cdiv, launch

QUANTIZED_WIDTH = 128

_FP8_MAX = tl.constexpr(fp8.LARGEST)
_UE8M0_LEAST_AMAX = tl.constexpr(fp8.UE8M0_LEAST_AMAX)
_LEAST_SCALE = tl.constexpr(torch.finfo(torch.float32).tiny)


class Rows(NamedTuple):
    values: Tensor  # (T, width), with a contiguous last axis
    scales: Tensor | None = None  # for e4m3 values: FP32 (T, width / 128), column by column as cuBLAS wants them


def activate(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) × up, in place of `gate`."""
    _launch(gate, up, Rows(gate), False)
    return gate


def quantize_rows(x: Tensor, ue8m0: bool, up: Tensor | None = None) -> Rows:
    """Of x, or with `up`, of silu(x) × up."""
    rows, width = x.shape
    scales = x.new_empty(cdiv(width, QUANTIZED_WIDTH), rows, dtype=torch.float32).T
    out = Rows(x.new_empty(rows, width, dtype=torch.float8_e4m3fn), scales)
    _launch(x, up, out, ue8m0)
    return out


def _launch(x: Tensor, up: Tensor | None, out: Rows, ue8m0: bool) -> None:
    rows, width = x.shape
    grid = cdiv(rows, 16), cdiv(width, QUANTIZED_WIDTH)
    launch(_prepare, grid, x, up, *out, rows, width, x.stride(0), UE8M0=ue8m0, ROWS=16, WIDTH=QUANTIZED_WIDTH)


@triton.jit(do_not_specialize=["row_count"])
def _prepare(
    x, up, out, scales, row_count, width, x_stride, UE8M0: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    mask = (rows < row_count) & (columns < width)
    values = tl.load(x + rows * x_stride + columns, mask, 0.0).to(tl.float32)
    if up is not None:
        values *= tl.sigmoid(values) * tl.load(up + rows * width + columns, mask, 0.0).to(tl.float32)
    if scales is not None:
        amax = tl.max(tl.abs(values), 1, keep_dims=True)
        if UE8M0:  # any mantissa bit carries into the exponent: the next power of two
            bits = tl.div_rn(tl.maximum(amax, _UE8M0_LEAST_AMAX), _FP8_MAX).to(tl.int32, bitcast=True)
            scale = ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
        else:
            scale = tl.maximum(tl.div_rn(amax, _FP8_MAX), _LEAST_SCALE)
        tl.store(scales + tl.program_id(1).to(tl.int64) * row_count + rows, scale, rows < row_count)
        values = tl.div_rn(values, scale)
    tl.store(out + rows * width + columns, values, mask)
