# mypy: allow-untyped-defs
"""The router: a product, then one kernel from its logits to the chosen experts and their gates."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import Routing, Weight
from .activations import Rows
from .device import launch, packed, padded
from .matrices import matrix_of
from .products import multiply
from .projections import check_input


def route(x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor, Tensor]:
    check_input(x, weight.shape[1], weight)
    tokens, experts = len(x), len(weight)
    logits = x.new_empty(tokens, experts, dtype=torch.float32)
    # Products of two 16-bit numbers are exact in FP32, so equal dtypes need no widening.
    multiply(Rows(packed(x if x.dtype == weight.dtype else x.float())), matrix_of(Weight(weight)), logits)

    indices, gates = x.new_empty(tokens, routing.top_k, dtype=torch.int64), logits.new_empty(tokens, routing.top_k)
    groups = routing.groups if routing.top_groups < routing.groups else 1
    launch(
        _choose,
        (tokens,),
        *(logits, None if bias is None else packed(bias), indices, gates, float(routing.scaling)),
        TOP_K=routing.top_k,
        PADDED_TOP_K=padded(routing.top_k),
        GROUPS=groups,
        PADDED_GROUPS=padded(groups),
        SIZE=experts // groups,
        PADDED_SIZE=padded(experts // groups),
        TOP_GROUPS=routing.top_groups,
        GROUP_RANK=routing.group_rank,
        SOFTMAX=routing.softmax,
        NORMALIZE=routing.normalize,
        num_warps=1,
    )
    return logits, gates, indices


@triton.jit
def _best(scores, names, is_free, axis: tl.constexpr):
    """The best free score and its name. A tie goes to the lower name."""
    best = tl.max(tl.where(is_free, scores, float("-inf")), axis, keep_dims=True)
    return best, tl.min(tl.where(is_free & (scores == best), names, 2**30), axis, keep_dims=True)


@triton.jit
def _without_nan(scores):
    """NaN ranks first, as in PyTorch's sort. Left alone it would equal nothing, and no expert would be chosen."""
    return tl.where(scores == scores, scores, float("inf"))


@triton.jit
def _choose(
    logits, bias, indices, gates, scaling,
    TOP_K: tl.constexpr, PADDED_TOP_K: tl.constexpr, GROUPS: tl.constexpr, PADDED_GROUPS: tl.constexpr,
    SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr, GROUP_RANK: tl.constexpr,
    SOFTMAX: tl.constexpr, NORMALIZE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, PADDED_GROUPS)[:, None], tl.arange(0, PADDED_SIZE)[None, :]
    experts, exists = groups * SIZE + members, (groups < GROUPS) & (members < SIZE)
    scores = tl.load(logits + token * GROUPS * SIZE + experts, exists, float("-inf"))
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    biased = _without_nan(scores if bias is None else scores + tl.load(bias + experts, exists, 0.0).to(tl.float32))

    is_free = exists
    if GROUPS > 1:
        strength, leader = _best(biased, experts, exists, 1)
        if GROUP_RANK == 2:
            second, _ = _best(biased, experts, exists & (experts != leader), 1)
            strength = _without_nan(strength + second)
        has_lost = groups < GROUPS
        for _ in tl.static_range(TOP_GROUPS):
            _, winner = _best(strength, groups, has_lost, 0)
            has_lost &= groups != winner
        biased = tl.where(has_lost, float("-inf"), biased)

    places = tl.arange(0, PADDED_TOP_K)[None, :]
    chosen = tl.zeros((1, PADDED_TOP_K), tl.int32)
    weights = tl.zeros((1, PADDED_TOP_K), tl.float32)
    for place in tl.static_range(TOP_K):
        _, expert = _best(biased, experts, is_free, None)
        is_it = is_free & (experts == expert)
        is_free &= ~is_it
        chosen = tl.where(places == place, expert, chosen)
        weights = tl.where(places == place, tl.sum(tl.where(is_it, scores, 0.0)), weights)
    if NORMALIZE:
        weights /= tl.sum(weights) + 1e-20
    tl.store(indices + token * TOP_K + places, chosen, places < TOP_K)
    tl.store(gates + token * TOP_K + places, weights * scaling, places < TOP_K)
