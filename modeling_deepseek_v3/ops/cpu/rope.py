"""Rotating queries and keys, and writing the cache."""

from functools import partial

import torch
from torch import Tensor

from .. import reference
from ..operands import Slots
from ..recording import is_recording
from .language import Value, Variable, ceil_div, loop, minimum, read, shuffle, when
from .launch import Kernel
from .target import LANES
from .vectors import copy, load, store, strips

_TOKENS_PER_TASK = 16


def rope_and_store(
    query: Tensor, latent: Tensor, rope_key: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, slots: Slots
) -> Tensor:
    (batch, length, heads, width), rank, rotary = query.shape, latent.shape[-1], rope_key.shape[-1]
    latents, rope_keys, start = slots
    # A replay finds its start in memory, where the host cannot check it: the kernel then drops what does not fit.
    counter, start = (start.data_ptr(), 0) if isinstance(start, Tensor) and is_recording() else (0, int(start))
    if not (
        query.dtype == latent.dtype == rope_key.dtype == latents.dtype == rope_keys.dtype
        and cos.dtype == sin.dtype == torch.float32
        and cos.shape == sin.shape
        and cos.shape in ((batch, length, rotary // 2), (1, length, rotary // 2))
        and latents.shape[::2] == (batch, rank)
        and rope_keys.shape == (*latents.shape[:2], rotary)
        and start + length <= latents.shape[1]
        and latents.is_cpu
        and cos.is_cpu
    ):
        return reference.rope_and_store(query, latent, rope_key, cos, sin, interleaved, slots)
    query, latent, rope_key, cos, sin = (x.contiguous() for x in (query, latent, rope_key, cos, sin))
    rotated = torch.empty_like(query)  # not in place: a hook may still hold the projection's output
    _rotate_and_store(
        ceil_div(batch * length, _TOKENS_PER_TASK), 0, query.data_ptr(), rotated.data_ptr(), latent.data_ptr(),
        rope_key.data_ptr(), cos.data_ptr(), sin.data_ptr(), cos.shape[0] * length, batch * length, length, heads,
        latents.data_ptr(), *latents.stride()[:2], rope_keys.data_ptr(), *rope_keys.stride()[:2], start, counter,
        latents.shape[1],
        dtype=query.dtype, width=width, rank=rank, rotary=rotary, interleaved=interleaved,
    )  # fmt: skip
    return rotated


@Kernel
def _rotate_and_store(
    task: Value, _: Value, query: Value, rotated: Value, latent: Value, rope_key: Value, cos: Value, sin: Value,
    angle_rows: Value, tokens: Value, length: Value, heads: Value,
    latents: Value, latents_per_sequence: Value, latents_per_key: Value,
    rope_keys: Value, rope_keys_per_sequence: Value, rope_keys_per_key: Value,
    given_start: Value, counter: Value, capacity: Value,
    *, dtype: torch.dtype, width: int, rank: int, rotary: int, interleaved: bool,
) -> None:  # fmt: skip
    size, plain = dtype.itemsize, width - rotary
    rotate = partial(_rotate, dtype, pairs=rotary // 2, interleaved=interleaved)
    start = Variable(given_start)
    with when(counter > 0):
        start.set(read(counter))
    for token in loop(task * _TOKENS_PER_TASK, minimum((task + 1) * _TOKENS_PER_TASK, tokens)):
        sequence, key, angles = token // length, start + token % length, token % angle_rows * (rotary // 2 * 4)
        with when(key < capacity):
            slot = latents + (sequence * latents_per_sequence + key * latents_per_key) * size
            copy(dtype, latent + token * (rank * size), dtype, slot, rank)
            slot = rope_keys + (sequence * rope_keys_per_sequence + key * rope_keys_per_key) * size
            rotate(rope_key + token * (rotary * size), slot, cos + angles, sin + angles)
        for head in loop(token * heads, (token + 1) * heads):
            source, target = query + head * (width * size), rotated + head * (width * size)
            copy(dtype, source, dtype, target, plain)
            rotate(source + plain * size, target + plain * size, cos + angles, sin + angles)


def _rotate(
    dtype: torch.dtype, source: Value, target: Value, cos: Value, sin: Value, *, pairs: int, interleaved: bool
) -> None:
    for offset, count in strips(pairs):
        lower, upper = offset * dtype.itemsize, (offset + pairs) * dtype.itemsize
        if interleaved:
            both = load(dtype, source + lower * 2, None if count is None else count * 2, 2 * LANES)
            real, imaginary = (shuffle(both, both, range(first, 2 * LANES, 2)) for first in (0, 1))
        else:
            real, imaginary = load(dtype, source + lower, count), load(dtype, source + upper, count)
        cosines, sines = (load(torch.float32, angles + offset * 4, count) for angles in (cos, sin))
        store(dtype, target + lower, real * cosines - imaginary * sines, count)
        store(dtype, target + upper, imaginary * cosines + real * sines, count)
