"""Every operation in plain PyTorch: its definition, the oracle of the kernels, and the path for other devices."""

import itertools
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import Format
from .derivatives import with_all_derivatives
from .operands import KeyMask, Routing, Slots, SwiGLU, Weight

Dequantize = Callable[[Weight, torch.dtype], Tensor]
Linear = Callable[[Tensor, Weight], Tensor]

# Bounds the mask that one call of scaled_dot_product_attention is given.
_QUERIES_PER_MASK = 1024


def quantize(matrix: Tensor, format: Format) -> Weight:
    return Weight.of(format, format.quantize(matrix))


def dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    """The matrix without its adapters, rounded once."""
    return weight.format.values(weight.parts).to(dtype)


def linear(x: Tensor, weight: Weight) -> Tensor:
    bias = None if weight.bias is None else weight.bias.to(x.dtype)
    return add_adapters(F.linear(x, dequantize(weight, x.dtype), bias), x, weight)


def input_gradient(gradient: Tensor, weight: Weight, dequantize: Dequantize = dequantize) -> Tensor:
    """That of `linear`'s input, from that of its output, without adapters."""
    return gradient @ dequantize(weight, gradient.dtype)


def add_adapters(output: Tensor, x: Tensor, weight: Weight) -> Tensor:
    for a, b, scaling, dropout in weight.adapters:
        dropped = F.dropout(x.to(a.dtype), dropout, training=dropout > 0)
        output = (output + F.linear(F.linear(dropped, a) * scaling, b)).to(output.dtype)
    return output


def swiglu(x: Tensor, weights: SwiGLU, linear: Linear = linear) -> Tensor:
    return linear(F.silu(linear(x, weights.gate)) * linear(x, weights.up), weights.down)


def experts(
    x: Tensor, indices: Tensor, gates: Tensor, weights: Mapping[int, SwiGLU], linear: Linear = linear
) -> Tensor:
    """(T, D): the sum over each token's chosen experts of gate × output. An index not in `weights` adds nothing."""
    return mix(x, indices, gates, weights, lambda index, rows: swiglu(rows, weights[index], linear)).to(x.dtype)


def mix(
    x: Tensor, indices: Tensor, gates: Tensor, present: Mapping[int, object], run: Callable[[int, Tensor], Tensor]
) -> Tensor:
    """`experts` for any `run(index, rows)`, called once for each chosen index in `present`, summed in FP32 or more."""
    ordered, pairs = indices.flatten().sort(stable=True)
    chosen, counts = ordered.unique_consecutive(return_counts=True)
    tokens, sizes = pairs // indices.shape[1], counts.tolist()
    output = torch.zeros_like(x, dtype=_wide(x))
    for index, rows, own_tokens, own_gates in zip(
        chosen.tolist(), x[tokens].split(sizes), tokens.split(sizes), gates.flatten()[pairs].split(sizes), strict=True
    ):
        if index in present:
            output.index_add_(0, own_tokens, run(index, rows).to(output) * own_gates[:, None])
    return output


def grouped_linear(x: Tensor, weights: Mapping[int, Weight], bounds: Tensor, transposed: bool = False) -> Tensor:
    """Rows bounds[g]:bounds[g + 1] of x (M, in) times weights[g]ᵀ, or of x (M, out) times weights[g] if `transposed`.

    The weights have one shape, and no bias or adapters. `bounds` is int64 and ascending. Every other row gives zeros.
    """
    edges = bounds.tolist()
    output = x.new_zeros(len(x), next(iter(weights.values())).shape[transposed])
    for group, weight in weights.items():
        if (rows := slice(edges[group], edges[group + 1])).start < rows.stop:
            matrix = dequantize(weight, x.dtype)
            torch.mm(x[rows], matrix if transposed else matrix.T, out=output[rows])
    return output


def grouped_outer(left: Tensor, right: Tensor, bounds: Tensor, dtype: torch.dtype) -> Tensor:
    """(G, I, J): each group's rows of left (M, I), transposed, times its rows of right (M, J). Zeros if empty."""
    spans = itertools.pairwise(bounds.tolist())
    return torch.stack([left[start:stop].T @ right[start:stop] for start, stop in spans]).to(dtype)


def route(x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor, Tensor]:
    """FP32 logits (T, E), FP32 gates (T, K), and their distinct experts (T, K) from best to worst. NaN is best."""
    with torch.autocast(x.device.type, enabled=False):
        logits = F.linear(x.float(), weight.float())
    scores = logits.softmax(-1) if routing.softmax else logits.sigmoid()
    biased = scores.detach() if bias is None else scores.detach() + bias
    if routing.top_groups < routing.groups:
        grouped = biased.unflatten(-1, (routing.groups, -1))
        strength = grouped.topk(routing.group_rank).values.sum(-1)
        losers = torch.ones_like(strength, dtype=torch.bool).scatter(-1, _best(strength, routing.top_groups), False)
        biased = grouped.masked_fill(losers[..., None], -torch.inf).flatten(-2)
    indices = _best(biased, routing.top_k)
    gates = scores.gather(-1, indices)
    if routing.normalize:
        gates = gates / (gates.sum(-1, keepdim=True) + 1e-20)
    return logits, gates * routing.scaling, indices


def _best(scores: Tensor, count: int) -> Tensor:
    """Unlike `topk`, gives a tie to the lower index, so that every backend chooses alike."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count].contiguous()


def add(x: Tensor, other: Tensor) -> Tensor:
    return x + other


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.to(_wide(x)), gain.shape, gain.to(_wide(x)), eps).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The sum, and its normalized form."""
    total = x + residual
    return total, rms_norm(total, gain, eps)


def rope_and_store(
    query: Tensor, latent: Tensor, rope_key: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, slots: Slots
) -> Tensor:
    """Store the latent (B, Q, R) and the rotated key (B, Q, P); return the query (B, Q, H, N + P), rotated.

    `cos` and `sin` are FP32, (B or 1, Q, P / 2). With `interleaved`, each input pair lies side by side. Either way the
    result has all first members, then all second ones, as in the caches of Transformers.
    """
    positions = torch.arange(query.shape[1], device=query.device) + slots.start
    slots.latents.index_copy_(1, positions, latent.to(slots.latents.dtype))
    slots.rope_keys.index_copy_(1, positions, _rotate(rope_key, cos, sin, interleaved).to(slots.rope_keys.dtype))
    plain, rotary = _split_query(query, rope_key)
    return torch.cat([plain, _rotate(rotary, cos[:, :, None], sin[:, :, None], interleaved)], -1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    real, imaginary = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(-1 if interleaved else -2)
    return torch.cat([real * cos - imaginary * sin, imaginary * cos + real * sin], -1).to(x.dtype)


def absorbed_attention(
    query: Tensor, latents: Tensor, rope_keys: Tensor, up: Weight, mask: KeyMask, scale: float
) -> Tensor:
    """(B, Q, H, V): attention straight over the latents (B, S, R), with `up` (H × (N + V), R) moved onto both ends."""
    wide = _wide(query)
    plain, rotary = _split_query(query.to(wide), rope_keys)
    matrix = dequantize(up, wide) + sum(b.to(wide) @ a.to(wide) * scaling for a, b, scaling, _ in up.adapters)
    per_head = matrix.unflatten(0, (query.shape[2], -1))
    to_key, to_value = per_head[:, : plain.shape[-1]], per_head[:, plain.shape[-1] :]
    latents = latents.to(wide)
    scores = torch.einsum("bqhr,bsr->bhqs", torch.einsum("bqhn,hnr->bqhr", plain, to_key), latents)
    scores = scores + torch.einsum("bqhp,bsp->bhqs", rotary, rope_keys.to(wide))
    mixed = torch.einsum("bhqs,bsr->bqhr", _softmax(scores * scale, mask), latents)
    return torch.einsum("bqhr,hvr->bqhv", mixed, to_value).to(query.dtype)


def expanded_attention(query: Tensor, expanded: Tensor, rope_keys: Tensor, mask: KeyMask, scale: float) -> Tensor:
    """(B, Q, H, V): attention over per-head keys and values, `expanded` (B, S, H, N + V)."""
    query, key, value = heads_first(query, expanded, rope_keys)
    value_width = value.shape[-1]
    width = max(value_width, key.shape[-1])  # PyTorch's flash kernels need one width
    query, key, value = (F.pad(x, (0, width - x.shape[-1])) if x.shape[-1] < width else x for x in (query, key, value))
    output = with_all_derivatives(
        lambda query, key, value, *_: _fused_attention(query, key, value, mask, scale),
        lambda query, key, value, custom=None: _weights(query, key, mask._replace(custom=custom), scale) @ value,
        *(x for x in (query, key, value, mask.custom) if x is not None),  # a caller's mask may be learned
    )
    return output[..., :value_width].transpose(1, 2)


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, mask: KeyMask, scale: float) -> Tensor:
    if mask.is_plain_causal:
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)
    parts = []
    for first in range(0, query.shape[2], _QUERIES_PER_MASK):
        rows = slice(first, first + _QUERIES_PER_MASK)
        seen = dense_mask(mask, key.shape[2], rows)
        seen = seen.to(query.dtype) if seen.is_floating_point() else seen
        parts.append(F.scaled_dot_product_attention(query[:, :, rows], key, value, seen, scale=scale))
    return torch.cat(parts, 2)


def attention_with_weights(
    query: Tensor, expanded: Tensor, rope_keys: Tensor, mask: KeyMask, scale: float, dropout: float = 0.0
) -> tuple[Tensor, Tensor]:
    """`expanded_attention`, and its probabilities (B, H, Q, S)."""
    query, key, value = heads_first(query, expanded, rope_keys)
    weights = F.dropout(_weights(query, key, mask, scale), dropout, training=dropout > 0)
    return (weights @ value).transpose(1, 2), weights


def _weights(query: Tensor, key: Tensor, mask: KeyMask, scale: float) -> Tensor:
    return _softmax((query @ key.mT).to(_wide(query)) * scale, mask).to(key.dtype)


def dense_mask(mask: KeyMask, key_count: int, rows: slice = slice(None)) -> Tensor:
    """(B, 1 or H, rows, S): true where a query sees a key, or the caller's own mask."""
    if mask.custom is not None:
        return mask.custom[:, :, rows, :key_count]
    keys = torch.arange(key_count, device=mask.end.device)
    seen = keys < mask.end[:, rows, None]
    if mask.start is not None:
        seen = seen & (keys >= mask.start[:, rows, None])
    if mask.valid is not None:
        seen = seen & F.pad(mask.valid, (0, key_count - mask.valid.shape[1]))[:, None]
    return seen[:, None]


def _softmax(scores: Tensor, mask: KeyMask) -> Tensor:
    seen = dense_mask(mask, scores.shape[-1])
    if seen.is_floating_point():
        return (scores + seen).softmax(-1)
    return scores.masked_fill(~seen, torch.finfo(scores.dtype).min).softmax(-1) * seen


def heads_first(query: Tensor, expanded: Tensor, rope_keys: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    plain_width = query.shape[-1] - rope_keys.shape[-1]
    shared = rope_keys[:, :, None].expand(-1, -1, query.shape[2], -1).to(expanded.dtype)
    key = torch.cat([expanded[..., :plain_width], shared], -1)
    return query.transpose(1, 2), key.transpose(1, 2), expanded[..., plain_width:].transpose(1, 2)


def _split_query(query: Tensor, rope_keys: Tensor) -> tuple[Tensor, Tensor]:
    plain_width = query.shape[-1] - rope_keys.shape[-1]
    return query[..., :plain_width], query[..., plain_width:]


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)
