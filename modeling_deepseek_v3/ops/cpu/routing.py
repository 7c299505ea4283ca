"""Choosing experts."""

import numba
import numpy as np
import torch
from torch import Tensor

from .. import reference
from ..operands import Routing, Weight
from .matrices import tabulate
from .projections import project


def route(x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor, Tensor]:
    table = tabulate((Weight(weight),))
    if table is None or x.shape[1:] != weight.shape[1:] or not (bias is None or bias.shape == weight.shape[:1]):
        return reference.route(x, weight, bias, routing)
    logits = project(x, table, torch.float32)
    offsets = np.zeros(table.layout.rows, np.float32) if bias is None else bias.float().numpy()
    indices, gates = _choose(logits.numpy(), offsets, *routing)
    return logits, torch.from_numpy(indices), torch.from_numpy(gates)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _choose(
    logits: np.ndarray, bias: np.ndarray, top_k: int, groups: int, top_groups: int, group_rank: int, softmax: bool,
    normalize: bool, scaling: float,
) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
    tokens, experts = logits.shape
    size, one = experts // groups, np.float32(1)
    indices, gates = np.empty((tokens, top_k), np.int64), np.empty((tokens, top_k), np.float32)
    scores, biased, strength = (
        np.empty(experts, np.float32),
        np.empty(experts, np.float32),
        np.empty(groups, np.float32),
    )
    best = np.empty(experts, np.int64)
    for token in range(tokens):
        _rank(logits[token], 0, experts, 1, best)
        largest, total = logits[token, best[0]], 0.0
        for expert in range(experts):
            logit = logits[token, expert]
            scores[expert] = np.exp(logit - largest) if softmax else one / (one + np.exp(-logit))
            total += scores[expert]
        for expert in range(experts):
            scores[expert] /= total if softmax else 1.0
            biased[expert] = scores[expert] + bias[expert]

        if top_groups < groups:
            for group in range(groups):
                _rank(biased, group * size, (group + 1) * size, group_rank, best)
                strength[group] = biased[best[0]] + (biased[best[1]] if group_rank > 1 else 0)
            _rank(strength, 0, groups, groups, best)
            for place in range(top_groups, groups):
                for expert in range(best[place] * size, (best[place] + 1) * size):
                    biased[expert] = -np.inf

        _rank(biased, 0, experts, top_k, best)
        total = 1e-20
        for place in range(top_k):
            total += scores[best[place]]
        for place in range(top_k):
            indices[token, place] = best[place]
            gates[token, place] = scores[best[place]] / (total if normalize else 1.0) * scaling
    return indices, gates


@numba.njit(cache=True, nogil=True)
def _rank(values: np.ndarray, start: int, stop: int, count: int, best: np.ndarray) -> None:
    """Put in `best` the indices of the `count` largest values of a range, by insertion. A tie goes to the first."""
    for index in range(start, stop):
        place = min(index - start, count)
        while place > 0 and values[index] > values[best[place - 1]]:
            if place < count:
                best[place] = best[place - 1]
            place -= 1
        if place < count:
            best[place] = index
