"""Turn weights of any format into the tensors that a checkpoint stores."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modeling_deepseek_v3 import ops
from modeling_deepseek_v3.checkpoint.shards import Entry
from modeling_deepseek_v3.checkpoint.tensors import TensorSpec, stored_as
from modeling_deepseek_v3.errors import CheckpointError, UnsupportedError
from modeling_deepseek_v3.formats import BlockFp8, Format, Int4Config, Scheme, require_scheme

# A tensor as successive runs of rows. Each but the last is a whole number of tiles high.
Bands = Callable[[], Iterable[ops.Weight]]


class Target(NamedTuple):
    entry: dict[str, Any] | None  # the `quantization_config` that says which projections are packed, and how
    dtype: str  # of all that is plain

    @property
    def scheme(self) -> Scheme:
        return require_scheme(self.entry)


# By the name that `--to` gives.
TARGETS = {
    "fp8": Target(BlockFp8().to_entry(), "bfloat16"),
    "int4": Target(Int4Config().to_dict(), "bfloat16"),
    "bf16": Target(None, "bfloat16"),
    "fp16": Target(None, "float16"),
}


def encode(spec: TensorSpec, format: Format, bands: Bands) -> Entry:
    """In `format`, or if that is plain, as the dtype of the spec."""
    if not format.fits(spec.shape):
        raise UnsupportedError(f"{spec.name} has shape {list(spec.shape)}, which {format} cannot hold")
    return Entry(tuple(stored_as(spec, format)), partial(_chunks, spec, format, bands))


def _chunks(spec: TensorSpec, format: Format, bands: Bands) -> Iterator[Tensor]:
    """The first part as it is made, and then the others, which are small."""
    scales = []
    for band in bands():
        weight = ops.repack(band, format, getattr(torch, spec.dtype))
        if weight is not band and not all(map(is_finite, weight.scales)):
            raise CheckpointError(f"{spec.name} holds NaN or infinity, which would spoil its whole block")
        if weight.data.dtype == torch.float16 != band.data.dtype and not is_finite(weight.data):
            largest = ops.dequantize(band, torch.float32).abs().max()
            raise CheckpointError(f"{spec.name} holds {largest:g}, which FP16 cannot: convert to bf16 instead")
        scales.append(weight.scales)
        yield weight.data
    yield from map(torch.cat, zip(*scales, strict=True))


def is_finite(values: Tensor) -> bool:
    """In one pass, with no mask as large as the tensor."""
    if values.dtype == torch.float8_e4m3fn:  # which has no infinity, and one NaN of either sign: all other bits set
        return bool(values.view(torch.int8).max() < 0x7F and values.view(torch.uint8).max() < 0xFF)
    values = values.float() if values.itemsize == 1 else values
    return not values.is_floating_point() or all(map(math.isfinite, values.aminmax()))
