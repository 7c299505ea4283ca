"""Turn weights of any precision into the tensors that a checkpoint stores."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from modeling_deepseek_v3 import ops
from modeling_deepseek_v3.architecture import Fp8Format, scale_shape
from modeling_deepseek_v3.checkpoint.tensors import FP8, SCALE_SUFFIX, TensorSpec
from modeling_deepseek_v3.errors import CheckpointError

from .shards import Entry

# A tensor as successive runs of rows. Each but the last is a whole number of FP8 blocks high.
Bands = Callable[[], Iterable[ops.Weight]]


def encode(spec: TensorSpec, fp8: Fp8Format | None, bands: Bands) -> Entry:
    """A projection as `fp8`, if that is given; anything else as the dtype of its spec."""
    if not fp8 or spec.kind != "projection":
        return Entry((spec,), partial(_plain, spec, bands))
    grid = scale_shape(spec.shape, fp8.block)
    scale = TensorSpec(spec.name + SCALE_SUFFIX, grid, "float32", spec.component, "scale")
    return Entry((spec._replace(dtype=FP8), scale), partial(_quantized, spec, fp8, bands))


def _plain(spec: TensorSpec, bands: Bands) -> Iterator[Tensor]:
    for band in bands():
        values = ops.dequantize(band, getattr(torch, spec.dtype))
        if values.dtype == torch.float16 != band.data.dtype and not is_finite(values):
            largest = ops.dequantize(band, torch.float32).abs().max()
            raise CheckpointError(f"{spec.name} holds {largest:g}, which FP16 cannot: convert to bf16 instead")
        yield values


def _quantized(spec: TensorSpec, fp8: Fp8Format, bands: Bands) -> Iterator[Tensor]:
    scales = []
    for band in bands():
        if band.scale is not None and Fp8Format(band.block, band.ue8m0) == fp8:
            codes, scale = band.data, band.scale
        else:
            values = band.data if band.scale is None else ops.dequantize(band, torch.float32)
            codes, scale = ops.quantize(values, fp8.block, fp8.ue8m0)
            if not is_finite(scale):
                raise CheckpointError(f"{spec.name} holds NaN or infinity, which would spoil its whole FP8 block")
        scales.append(scale)
        yield codes
    yield torch.cat(scales)


def is_finite(values: Tensor) -> bool:
    """In one pass, with no mask as large as the tensor."""
    if values.dtype == torch.float8_e4m3fn:  # which has no infinity, and one NaN of either sign: all other bits set
        return bool(values.view(torch.int8).max() < 0x7F and values.view(torch.uint8).max() < 0xFF)
    values = values.float() if values.itemsize == 1 else values
    return all(map(math.isfinite, values.aminmax()))
