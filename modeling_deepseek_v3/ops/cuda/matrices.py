"""How weights become a kernel's argument: one matrix, or a bank of like matrices through a table of their addresses."""

from array import array
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from math import gcd

import torch
import triton.language as tl
from torch import Tensor

from ...formats import BlockFp8, Format
from ...formats.coding import Coded
from ...formats.gguf import SplitUpProjection
from ...formats.transposed import Awq, Gptq
from ..operands import Weight
from .decoders import FloatMatrix, Matrix, PackedMatrix, coded, transposed
from .decoders.packed import Layout, Packing
from .device import gpu_of

_ELEMENTS = {
    torch.uint8: tl.uint8,
    torch.int8: tl.int8,
    torch.int32: tl.int32,
    torch.int64: tl.int64,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}

_UNSCALED_BLOCK = (128, 128)  # tiles are fitted to blocks, so plain matrices are tiled as the published ones
_WIDEST_LOAD = 16  # bytes

# A CUDA graph reads the tables that it was captured with and holds no reference to them. Each takes a few kilobytes.
_captured_tables: set[Tensor] = set()


def can_decode(weights: Iterable[Weight]) -> bool:
    return all(map(_can_decode, weights))


def _can_decode(weight: Weight) -> bool:
    if isinstance(weight.format, BlockFp8) or not weight.format.is_packed:
        return True
    return _packing(weight.format) is not None and all(
        part.numel() == 1 or part.stride(-1) == 1 or part.shape[-1] == 1 for part in _read_parts(weight)
    )


def can_capture(weight: Weight) -> bool:
    """Whether a CUDA graph can hold its products. What has no decoder is dequantized with the help of the host."""
    return can_decode(halves_of(weight) if isinstance(weight.format, SplitUpProjection) else [weight])


def rounds_to_powers_of_two(weight: Weight) -> bool:
    """Whether the scales of its quantized inputs do."""
    return isinstance(weight.format, BlockFp8) and weight.format.ue8m0


def halves_of(weight: Weight) -> tuple[Weight, Weight]:
    """Of a split `kv_b_proj`: each head's transposed key rows (H × R, N), and its value rows (H × V, R)."""
    assert isinstance(weight.format, SplitUpProjection)
    return Weight(weight.data, (), weight.format.key_format), Weight(weight.scales[0], (), weight.format.value_format)


def matrix_of(weight: Weight) -> Matrix:
    parts = [part if _stored_as(part) == part.dtype else part.view(torch.uint8) for part in _read_parts(weight)]
    return _describe(weight, parts, gcd(_WIDEST_LOAD, weight.data.data_ptr()))


def banks_of(weights: Iterable[tuple[int, Weight]], groups: int) -> list[Matrix]:
    """A bank for each kind of weight; usually there is one. The addresses are read anew, so they are never stale."""
    kinds: dict[tuple, tuple[Weight, array]] = {}
    for group, weight in weights:
        parts = _read_parts(weight)
        kind = weight.format.name, weight.data.device, weight.data.shape, *[(x.dtype, x.stride()) for x in parts]
        if kind not in kinds:
            kinds[kind] = weight, array("q", bytes(8 * groups * len(parts)))
        kinds[kind][1][group::groups] = array("q", [part.data_ptr() for part in parts])

    banks = []
    for weight, addresses in kinds.values():
        tables = _upload(addresses.tobytes(), groups, weight.data.device)
        if tables[0].is_cuda and _is_capturing(tables[0]):
            _captured_tables.add(tables[0])
        banks.append(_describe(weight, tables, gcd(_WIDEST_LOAD, *addresses[:groups])))
    return banks


@lru_cache(4096)
def _upload(addresses: bytes, groups: int, device: torch.device) -> tuple[Tensor, ...]:
    """A table for each part. Keyed by numbers alone, so it keeps no weight alive."""
    return torch.frombuffer(bytearray(addresses), dtype=torch.int64).to(device).split(groups)


def _is_capturing(table: Tensor) -> bool:
    with torch.cuda.device(table.device):
        return torch.cuda.is_current_stream_capturing()


@cache
def _packing(format: Format) -> Packing | None:
    if isinstance(format, Coded):
        return coded.packing_of(format.coding)
    return transposed.packing_of(format) if isinstance(format, Awq | Gptq) else None


def _read_parts(weight: Weight) -> tuple[Tensor, ...]:
    """Without those that are kept only to be saved again."""
    if len(weight.scales) > 1 and (packing := _packing(weight.format)):
        return weight.parts[: packing.part_count]
    return weight.parts


def _stored_as(part: Tensor) -> torch.dtype:
    """Triton refuses the e4m3 type on a card without FP8 units, so there the codes travel as bytes."""
    return torch.uint8 if part.dtype == torch.float8_e4m3fn and not gpu_of(part).has_fp8 else part.dtype


def _describe(weight: Weight, tensors: Sequence[Tensor], alignment: int) -> Matrix:
    """`tensors` are the parts, or their tables, and `alignment` is that of the first part's addresses."""
    if packing := _packing(weight.format):
        return _describe_packed(weight, packing, tensors, alignment)
    scale, scale_strides = (tensors[1], weight.scales[0].stride()) if weight.scales else (None, (0, 0))
    block = weight.format.tile if weight.scales else _UNSCALED_BLOCK
    constants = map(tl.constexpr, (*block, _ELEMENTS[_stored_as(weight.data)], alignment, "floats"))
    return FloatMatrix._make((tensors[0], scale, *weight.shape, *weight.data.stride(), *scale_strides, *constants))


def _describe_packed(weight: Weight, packing: Packing, tensors: Sequence[Tensor], alignment: int) -> PackedMatrix:
    parts, (rows, columns) = _read_parts(weight), weight.shape
    strides = tuple(part.stride(0) if part.numel() > 1 else 0 for part in parts)
    alignment = gcd(alignment, strides[0] * weight.data.itemsize)
    if alignment < packing.least_alignment:
        raise ValueError(f"The rows of a matrix in {weight.format} must begin at even addresses")
    granule = gcd(2 * _WIDEST_LOAD, rows if packing.is_by_columns else columns)
    layout = Layout(packing, tuple(_ELEMENTS[_stored_as(part)] for part in parts), alignment, granule)
    constants = tl.constexpr(packing.decoder), tl.constexpr(layout)
    return PackedMatrix(tensors[0], tuple(tensors), strides, rows, columns, *constants)
