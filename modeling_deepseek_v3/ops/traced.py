"""The backend under `torch.compile`. It cannot trace Numba or a table of addresses, so each kernel is a custom op.

A custom op takes no named tuples, so weights and masks are taken apart before it and put together inside.
"""

from collections.abc import Iterable, Mapping
from types import ModuleType

import torch
from torch import Tensor
from torch.library import custom_op

from ..formats import Format
from . import kernels
from .operands import KeyMask, LowRank, Routing, Slots, SwiGLU, Weight

# Inductor fuses the norms with their neighbours; the rest are not part of a forward pass.
from .reference import add_rms_norm, dequantize, grouped_linear, grouped_outer, input_gradient, quantize, rms_norm  # noqa: F401

Tensors = list[Tensor | None]

# These keep a table on the device between calls, which the memory pools of Inductor's CUDA graphs forbid.
_KEEPS_A_TABLE = (torch.Tag.cudagraph_unsafe,)


def linear(x: Tensor, weight: Weight) -> Tensor:
    return _linear(x, *_flatten([weight]))


def swiglu(x: Tensor, weights: SwiGLU) -> Tensor:
    return _swiglu(x, *_flatten(weights))


def experts(x: Tensor, indices: Tensor, gates: Tensor, weights: Mapping[int, SwiGLU]) -> Tensor:
    return _experts(x, indices, gates, list(weights), *_flatten(w for expert in weights.values() for w in expert))


def route(x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor, Tensor]:
    return _route(x, weight, bias, list(routing[:4]), routing.softmax, routing.normalize, routing.scaling)


def rope_and_store(
    query: Tensor, latent: Tensor, rope_key: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, slots: Slots
) -> Tensor:
    start = slots.start if isinstance(slots.start, Tensor) else query.new_full((), slots.start, dtype=torch.int64)
    return _rope_and_store(query, latent, rope_key, cos, sin, interleaved, slots.latents, slots.rope_keys, start)


def absorbed_attention(
    query: Tensor, latents: Tensor, rope_keys: Tensor, up: Weight, mask: KeyMask, scale: float
) -> Tensor:
    return _absorbed_attention(query, latents, rope_keys, *_flatten([up]), mask.end, mask.start, mask.valid, scale)


def expanded_attention(query: Tensor, expanded: Tensor, rope_keys: Tensor, mask: KeyMask, scale: float) -> Tensor:
    ranges = mask.end, mask.start, mask.valid
    return _expanded_attention(query, expanded, rope_keys, *ranges, mask.is_plain_causal, scale)


def _flatten(weights: Iterable[Weight]) -> tuple[Tensors, str, list[float]]:
    tensors: Tensors = []
    forms: list[str] = []
    scalings: list[float] = []
    for weight in weights:
        tensors += [weight.data, *weight.scales, weight.bias]
        forms.append(f"{len(weight.adapters)} {int(weight.may_round_input)} {weight.format.name}")
        for adapter in weight.adapters:
            tensors += [adapter.a, adapter.b]
            scalings.append(adapter.scaling)
    return tensors, ";".join(forms), scalings


def _weights(tensors: list, forms: str, scalings: list[float]) -> list[Weight]:
    tensor, scaling, weights = iter(tensors).__next__, iter(scalings).__next__, []
    for form in forms.split(";"):
        count, may_round, name = form.split(" ", 2)
        format = Format.by_name[name]
        data, scales, bias = tensor(), tuple(tensor() for _ in format.keys[1:]), tensor()
        adapters = tuple(LowRank(tensor(), tensor(), scaling()) for _ in range(int(count)))
        weights.append(Weight(data, scales, format, bias, adapters, may_round == "1"))
    return weights


def _kernels(x: Tensor) -> ModuleType:
    return kernels.for_device(x.device)


def _as_promised(result: Tensor, x: Tensor) -> Tensor:
    """Compiled code relies on the dtype and strides that an op's fake gives."""
    return result.to(x.dtype).contiguous()


@custom_op("deepseek_v3::linear", mutates_args=())
def _linear(x: Tensor, tensors: Tensors, forms: str, scalings: list[float]) -> Tensor:
    return _as_promised(_kernels(x).linear(x, *_weights(tensors, forms, scalings)), x)


@custom_op("deepseek_v3::swiglu", mutates_args=())
def _swiglu(x: Tensor, tensors: Tensors, forms: str, scalings: list[float]) -> Tensor:
    return _as_promised(_kernels(x).swiglu(x, SwiGLU(*_weights(tensors, forms, scalings))), x)


@custom_op("deepseek_v3::experts", mutates_args=(), tags=_KEEPS_A_TABLE)
def _experts(
    x: Tensor,
    indices: Tensor,
    gates: Tensor,
    present: list[int],
    tensors: Tensors,
    forms: str,
    scalings: list[float],
) -> Tensor:
    flat = _weights(tensors, forms, scalings)
    weights = {index: SwiGLU(*flat[3 * place : 3 * place + 3]) for place, index in enumerate(present)}
    return _as_promised(_kernels(x).experts(x, indices, gates, weights), x)


@custom_op("deepseek_v3::route", mutates_args=())
def _route(
    x: Tensor, weight: Tensor, bias: Tensor | None, counts: list[int], softmax: bool, normalize: bool, scaling: float
) -> tuple[Tensor, Tensor, Tensor]:
    return _kernels(x).route(x, weight, bias, Routing._make((*counts, softmax, normalize, scaling)))


@custom_op("deepseek_v3::rope_and_store", mutates_args=("latents", "rope_keys"))
def _rope_and_store(
    query: Tensor,
    latent: Tensor,
    rope_key: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    latents: Tensor,
    rope_keys: Tensor,
    start: Tensor,
) -> Tensor:
    slots = Slots(latents, rope_keys, start)
    return _as_promised(_kernels(query).rope_and_store(query, latent, rope_key, cos, sin, interleaved, slots), query)


@custom_op("deepseek_v3::absorbed_attention", mutates_args=())
def _absorbed_attention(
    query: Tensor,
    latents: Tensor,
    rope_keys: Tensor,
    tensors: Tensors,
    forms: str,
    scalings: list[float],
    end: Tensor,
    start: Tensor | None,
    valid: Tensor | None,
    scale: float,
) -> Tensor:
    (up,), mask = _weights(tensors, forms, scalings), KeyMask(end, start, valid)
    return _as_promised(_kernels(query).absorbed_attention(query, latents, rope_keys, up, mask, scale), query)


@custom_op("deepseek_v3::expanded_attention", mutates_args=())
def _expanded_attention(
    query: Tensor,
    expanded: Tensor,
    rope_keys: Tensor,
    end: Tensor,
    start: Tensor | None,
    valid: Tensor | None,
    is_plain_causal: bool,
    scale: float,
) -> Tensor:
    mask = KeyMask(end, start, valid, is_plain_causal)
    return _as_promised(_kernels(query).expanded_attention(query, expanded, rope_keys, mask, scale), query)


def _values(query: Tensor, rope_keys: Tensor, key_and_value_width: int) -> Tensor:
    return query.new_empty(*query.shape[:3], key_and_value_width - query.shape[3] + rope_keys.shape[2])


@_route.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None, counts: list[int], *_: object) -> tuple[Tensor, Tensor, Tensor]:
    logits, chosen = x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32), (x.shape[0], counts[0])
    return logits, logits.new_empty(chosen), logits.new_empty(chosen, dtype=torch.int64)


_linear.register_fake(lambda x, *weight: x.new_empty(*x.shape[:-1], _weights(*weight)[0].shape[0]))
_swiglu.register_fake(lambda x, *_: x.new_empty(x.shape))
_experts.register_fake(lambda x, *_: x.new_empty(x.shape))
_rope_and_store.register_fake(lambda query, *_: query.new_empty(query.shape))
_absorbed_attention.register_fake(
    lambda query, _, keys, *rest: _values(query, keys, _weights(*rest[:3])[0].shape[0] // query.shape[2])
)
_expanded_attention.register_fake(lambda query, expanded, keys, *_: _values(query, keys, expanded.shape[3]))
