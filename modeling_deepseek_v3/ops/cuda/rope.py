# mypy: allow-untyped-defs
"""Rotation of queries and keys, and the write into the cache, in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import Slots
from .device import cdiv, launch, packed, padded


def rope_and_store(
    query: Tensor, latent: Tensor, rope_key: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, slots: Slots
) -> Tensor:
    batch, queries, heads, width = query.shape
    rank, pairs = latent.shape[2], rope_key.shape[2] // 2
    if len(slots.latents) != batch:
        raise ValueError(f"The cache holds {len(slots.latents)} sequences, but the input has {batch}")
    query, latent, rope_key = query.contiguous(), packed(latent), packed(rope_key)
    cos, sin = (x.contiguous().expand(batch, queries, pairs) for x in (cos, sin))
    rotated = torch.empty_like(query)  # not in place: a hook may still hold the projection's output
    start = (slots.start, 0) if isinstance(slots.start, Tensor) else (None, slots.start)
    launch(
        _rope_and_store,
        (batch * queries, cdiv(heads, 16) + 1),
        *(query, rotated),
        *(latent, rope_key, cos, sin, slots.latents, slots.rope_keys, *start, slots.latents.shape[1], queries),
        *(x.stride()[:2] for x in (latent, rope_key, cos, slots.latents, slots.rope_keys)),
        HEADS=heads,
        WIDTH=width,
        PADDED_PLAIN=padded(width - 2 * pairs),
        RANK=rank,
        PADDED_RANK=padded(rank),
        PAIRS=pairs,
        PADDED_PAIRS=padded(pairs),
        INTERLEAVED=interleaved,
        ROWS=16,
        debug=True,  # keeps the assertion
        sanitize_overflow=False,
    )
    return rotated


@triton.jit
def _rotate(
    source, target, present, cos, sin, PAIRS: tl.constexpr, PADDED_PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr
):
    pairs = tl.arange(0, PADDED_PAIRS)[None, :]
    cosines, sines = tl.load(cos + pairs, pairs < PAIRS, 0.0), tl.load(sin + pairs, pairs < PAIRS, 0.0)
    mask = present & (pairs < PAIRS)
    if INTERLEAVED:
        columns = tl.arange(0, 2 * PADDED_PAIRS)[None, :]
        values = tl.load(source + columns, present & (columns < 2 * PAIRS), 0.0).to(tl.float32)
        real, imaginary = tl.split(tl.reshape(values, (values.shape[0], PADDED_PAIRS, 2)))
    else:
        real = tl.load(source + pairs, mask, 0.0).to(tl.float32)
        imaginary = tl.load(source + PAIRS + pairs, mask, 0.0).to(tl.float32)
    tl.store(target + pairs, real * cosines - imaginary * sines, mask)
    tl.store(target + PAIRS + pairs, imaginary * cosines + real * sines, mask)


@triton.jit(do_not_specialize=["start", "capacity", "queries"])
def _rope_and_store(
    query, rotated, latent, rope_key, cos, sin, latents, rope_keys, length, start, capacity, queries,
    latent_strides, key_strides, angle_strides, latents_strides, keys_strides,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED_PLAIN: tl.constexpr, RANK: tl.constexpr,
    PADDED_RANK: tl.constexpr, PAIRS: tl.constexpr, PADDED_PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
):  # fmt: skip
    """For each token, one program stores the key and the others rotate the heads of the query."""
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sequence, step = token // queries, token % queries
    angle = sequence * angle_strides[0] + step * angle_strides[1]
    if part > 0:
        heads = (part - 1) * ROWS + tl.arange(0, ROWS)[:, None]
        head, plain = (token * HEADS + heads) * WIDTH, tl.arange(0, PADDED_PLAIN)[None, :]
        is_plain = (heads < HEADS) & (plain < WIDTH - 2 * PAIRS)
        tl.store(rotated + head + plain, tl.load(query + head + plain, is_plain), is_plain)
        rest = head + (WIDTH - 2 * PAIRS)
        _rotate(query + rest, rotated + rest, heads < HEADS, cos + angle, sin + angle, PAIRS, PADDED_PAIRS, INTERLEAVED)
    else:
        slot = step + (start if length is None else tl.load(length))
        tl.device_assert(slot < capacity, "the cache is full")
        columns = tl.arange(0, PADDED_RANK)
        values = tl.load(latent + sequence * latent_strides[0] + step * latent_strides[1] + columns, columns < RANK)
        tl.store(latents + sequence * latents_strides[0] + slot * latents_strides[1] + columns, values, columns < RANK)
        source = rope_key + sequence * key_strides[0] + step * key_strides[1]
        target = rope_keys + sequence * keys_strides[0] + slot * keys_strides[1]
        _rotate(source, target, True, cos + angle, sin + angle, PAIRS, PADDED_PAIRS, INTERLEAVED)
