"""One function per operation. Each runs a kernel for its input's device, or a differentiable form if it must.

`reference` defines and documents them. This package knows tensors only, nothing of Transformers.
"""

import math
from collections.abc import Iterable, Mapping
from types import ModuleType

import torch
from torch import Tensor

from ..formats import Format
from . import autograd, reference
from .backends import backend
from .derivatives import is_transformed
from .operands import KeyMask, LowRank, Routing, Slots, SwiGLU, Weight
from .recording import is_recording

__all__ = [
    "KeyMask",
    "LowRank",
    "Routing",
    "Slots",
    "SwiGLU",
    "Weight",
    "add",
    "add_rms_norm",
    "can_capture",
    "dequantize",
    "expanded_attention",
    "experts",
    "latent_attention",
    "linear",
    "quantize",
    "repack",
    "rms_norm",
    "rope_and_store",
    "route",
    "swiglu",
]

# Keys and values are expanded for as many heads at a time as fit in this many elements.
_EXPANDED_ELEMENTS = 2**26


def quantize(matrix: Tensor, format: Format) -> Weight:
    return backend(matrix).quantize(matrix.detach(), format)


def dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    return backend(weight.data, dtype).dequantize(weight, dtype)


def repack(weight: Weight, format: Format, dtype: torch.dtype) -> Weight:
    """The matrix in `format`, or as `dtype` if that is plain. What is stored so already keeps its bits."""
    if not format.is_packed:
        return Weight(dequantize(weight, dtype))
    if format == weight.format:
        return weight
    return quantize(dequantize(weight, torch.float32) if weight.format.is_packed else weight.data, format)


def can_capture(weight: Weight) -> bool:
    """Whether a step that uses it can be replayed, which runs no Python."""
    if not weight.format.is_packed:
        return True
    kernels = backend(weight.data, torch.float32)
    return not weight.format.decodes_on_host and (not hasattr(kernels, "can_capture") or kernels.can_capture(weight))


def linear(x: Tensor, weight: Weight) -> Tensor:
    return _for_products([weight], x).linear(x, weight)


def swiglu(x: Tensor, weights: SwiGLU) -> Tensor:
    return _for_products(weights, x).swiglu(x, weights)


def experts(x: Tensor, indices: Tensor, gates: Tensor, weights: Mapping[int, SwiGLU]) -> Tensor:
    matrices = (weight for expert in weights.values() for weight in expert)
    return _for_products(matrices, x, gates).experts(x, indices, gates, weights)


def route(x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor, Tensor]:
    return _pick(x, weight).route(x, weight, bias, routing)


def add(x: Tensor, other: Tensor) -> Tensor:
    """A replay starts a run of kernels without Python, so in a recording even a sum is worth one."""
    return _pick(x, other).add(x, other) if is_recording() else x + other


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return _pick(x, gain).rms_norm(x, gain, eps)


def add_rms_norm(x: Tensor, residual: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _pick(x, residual, gain).add_rms_norm(x, residual, gain, eps)


def rope_and_store(
    query: Tensor, latent: Tensor, rope_key: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, slots: Slots
) -> Tensor:
    return _pick(query, latent, rope_key).rope_and_store(query, latent, rope_key, cos, sin, interleaved, slots)


def expanded_attention(query: Tensor, expanded: Tensor, rope_keys: Tensor, mask: KeyMask, scale: float) -> Tensor:
    kernels = backend(query)
    if not getattr(kernels, "DIFFERENTIATES_ATTENTION", False):
        kernels = _pick(query, expanded, rope_keys)
    return (kernels if mask.custom is None else reference).expanded_attention(query, expanded, rope_keys, mask, scale)


def latent_attention(
    query: Tensor, latents: Tensor, rope_keys: Tensor, up: Weight, mask: KeyMask, scale: float
) -> Tensor:
    """Attention over a latent history, in whichever of its two forms costs less."""
    batch, queries, heads, width = query.shape
    _, keys, rank = latents.shape
    up_width = up.shape[0] // heads
    trains = _trains([up], query, latents, rope_keys)
    # Multiplications per head: each form applies `up` on one side, then works on every query-key pair.
    absorbed_cost = queries * up_width * rank + queries * keys * (2 * rank + rope_keys.shape[-1])
    expanded_cost = keys * up_width * rank + queries * keys * (up_width + rope_keys.shape[-1])
    if absorbed_cost <= expanded_cost and not trains:
        chosen = backend(query) if mask.custom is None else reference
        return chosen.absorbed_attention(query, latents, rope_keys, up, mask, scale)

    aligned = math.lcm(up.format.tile[0], up_width) // up_width  # this many heads end on the edge of a tile
    step = max(1, _EXPANDED_ELEMENTS // (batch * keys * up_width * aligned)) * aligned
    if step >= heads or trains or mask.custom is not None:
        return expanded_attention(query, linear(latents, up).unflatten(-1, (heads, -1)), rope_keys, mask, scale)
    output = query.new_empty(batch, queries, heads, up_width - width + rope_keys.shape[-1])
    for first in range(0, heads, step):
        some = slice(first, first + step)
        expanded = linear(latents, up.rows(first * up_width, some.stop * up_width)).unflatten(-1, (-1, up_width))
        output[:, :, some] = expanded_attention(query[:, :, some], expanded, rope_keys, mask, scale)
    return output


def _for_products(weights: Iterable[Weight], x: Tensor, *others: Tensor) -> ModuleType:
    return autograd if _trains(weights, x, *others) and not is_transformed() else backend(x)


def _pick(x: Tensor, *others: Tensor) -> ModuleType:
    return reference if _trains((), x, *others) else backend(x)


def _trains(weights: Iterable[Weight], *tensors: Tensor) -> bool:
    """Whether a gradient or dropout will be needed. Kernels give neither."""
    has_grad = torch.is_grad_enabled()
    if has_grad and any(tensor.requires_grad for tensor in tensors):
        return True
    for weight in weights:
        if has_grad and any(tensor.requires_grad for tensor in weight.tensors()):
            return True
        if weight.adapters and any(adapter.dropout for adapter in weight.adapters):
            return True
    return False
