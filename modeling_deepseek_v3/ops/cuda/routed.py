# mypy: allow-untyped-defs
"""Routed experts in a fixed number of launches. A pair is one choice of one token; no sum depends on timing."""

from collections import defaultdict
from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import reference
from ..operands import SwiGLU, Weight
from .device import cdiv, launch, packed, padded
from .matrices import banks_of, can_decode, rounds_to_powers_of_two
from .products import Groups
from .projections import Projection, check_input, feed_forward, linear


def experts(x: Tensor, indices: Tensor, gates: Tensor, weights: Mapping[int, SwiGLU]) -> Tensor:
    if not weights or not len(x):
        return torch.zeros_like(x)
    if not all(map(can_decode, weights.values())):
        return reference.experts(x, indices, gates, weights, linear)
    count, (tokens, choices), width = max(weights) + 1, indices.shape, x.shape[1]
    projections = [
        _projection(dict(zip(weights, column, strict=True)), count) for column in zip(*weights.values(), strict=True)
    ]
    gate = projections[0].matrices
    if len({matrix.outputs for matrix in gate}) > 1:  # the experts of one call share a buffer, and so a width
        kinds: dict[int, dict[int, SwiGLU]] = defaultdict(dict)
        for index, expert in weights.items():
            kinds[expert.gate.shape[0]][index] = expert
        return torch.stack([experts(x, indices, gates, some) for some in kinds.values()]).sum(0)
    for matrix in gate:
        check_input(x, matrix.inputs, matrix.data)

    indices, pairs = indices.contiguous(), tokens * choices
    # With so few pairs, an expert is seldom chosen twice, and sorting would cost more than it saves.
    groups = Groups(count, indices) if tokens == 1 or 4 * pairs <= count else _sort(indices, count)
    outputs = feed_forward(packed(x), projections, pairs, groups)
    out = x.new_empty(tokens, width)
    present = gate[0].data if len(gate) == 1 else torch.stack([matrix.data for matrix in gate]).sum(0)
    launch(
        _sum_choices,
        (tokens, cdiv(width, 512)),
        *(out, outputs, indices, gates.contiguous(), present, count, width),
        CHOICES=choices,
        PADDED_CHOICES=padded(choices),
        WIDTH=512,
    )
    return out


def _projection(weights: Mapping[int, Weight], count: int) -> Projection:
    """Adapters that agree in rank and scaling go together, so that each such kind costs two launches."""
    kinds = defaultdict(list)
    for index, weight in weights.items():
        for place, (a, b, scaling, _) in enumerate(weight.adapters):
            kinds[place, scaling, b.shape, a.dtype, b.dtype, a.stride(), b.stride()].append((index, a, b))
    adapters = []
    for (_, scaling, *_), members in kinds.items():
        (down,) = banks_of(((index, Weight(a)) for index, a, _ in members), count)
        (up,) = banks_of(((index, Weight(b)) for index, _, b in members), count)
        adapters.append((down, up, scaling))
    return Projection(banks_of(weights.items(), count), adapters, rounds_to_powers_of_two(next(iter(weights.values()))))


def _sort(indices: Tensor, count: int) -> Groups:
    pairs = indices.numel()
    bounds, order = indices.new_empty(count + 1, dtype=torch.int64), indices.new_empty(pairs, dtype=torch.int32)
    launch(_sort_pairs, (count + 1,), indices, bounds, order, pairs, PAIRS=2048, num_warps=8)
    return Groups(count, bounds=bounds, order=order)


@triton.jit(do_not_specialize=["pair_count"])
def _sort_pairs(indices, bounds, order, pair_count, PAIRS: tl.constexpr):
    """A counting sort with a program for each expert: it counts the pairs before its own, then lists its own."""
    expert = tl.program_id(0)
    earlier = tl.zeros((PAIRS,), tl.int32)
    for start in range(0, pair_count, PAIRS):
        pairs = start + tl.arange(0, PAIRS)
        earlier += (tl.load(indices + pairs, pairs < pair_count, expert) < expert).to(tl.int32)
    place = tl.sum(earlier, 0)
    tl.store(bounds + expert, place)
    for start in range(0, pair_count, PAIRS):
        pairs = start + tl.arange(0, PAIRS)
        is_own = tl.load(indices + pairs, pairs < pair_count, -1) == expert
        tl.store(order + place + tl.cumsum(is_own.to(tl.int32), 0) - 1, pairs, is_own)
        place += tl.sum(is_own.to(tl.int32), 0)


@triton.jit(do_not_specialize=["count"])
def _sum_choices(
    out, outputs, indices, gates, addresses, count, width,
    CHOICES: tl.constexpr, PADDED_CHOICES: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    token, choices = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_CHOICES)
    pairs = token * CHOICES + choices
    chosen = tl.load(indices + pairs, choices < CHOICES, -1)
    present = tl.load(addresses + chosen, (chosen >= 0) & (chosen < count), 0) != 0
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    values = tl.load(
        outputs + pairs[:, None] * width + columns[None, :], present[:, None] & (columns < width)[None, :], 0.0
    )
    weighted = values.to(tl.float32) * tl.load(gates + pairs, present, 0.0).to(tl.float32)[:, None]
    tl.store(out + token * width + columns, tl.sum(weighted, 0), columns < width)
