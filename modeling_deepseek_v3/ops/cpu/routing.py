"""Choosing experts."""

import torch
from torch import Tensor

from .. import reference
from ..operands import Routing, Weight
from .language import F32, Value, Variable, ceil_div, loop, maximum, minimum, read, round_up, when, where, write
from .launch import Kernel
from .matrices import is_plain, tabulate
from .projections import project
from .target import CACHE_LINE
from .vectors import LOG2_E, copy, exp2, filled, load, store, strips

_TOKENS_PER_TASK = 16
FP32 = torch.float32


def route(x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor, Tensor]:
    table, experts = tabulate((Weight(weight),)), weight.shape[0]
    if table is None or x.shape[1:] != weight.shape[1:] or not (bias is None or is_plain(bias, FP32, (experts,))):
        return reference.route(x, weight, bias, routing)
    logits, tokens = project(x, table, FP32), x.shape[0]
    indices, gates = x.new_empty(tokens, routing.top_k, dtype=torch.int64), logits.new_empty(tokens, routing.top_k)
    _choose(
        ceil_div(tokens, _TOKENS_PER_TASK), round_up(4 * experts * 4, CACHE_LINE), logits.data_ptr(),
        0 if bias is None else bias.data_ptr(), indices.data_ptr(), gates.data_ptr(), tokens, experts, routing=routing,
    )  # fmt: skip
    return logits, gates, indices


@Kernel
def _choose(
    task: Value, scratch: Value, logits: Value, bias: Value, indices: Value, gates: Value, tokens: Value,
    experts: Value, *, routing: Routing,
) -> None:  # fmt: skip
    scores, biased, eligible, strengths = (scratch + experts * (4 * part) for part in range(4))
    for token in loop(task * _TOKENS_PER_TASK, minimum((task + 1) * _TOKENS_PER_TASK, tokens)):
        _score(logits + token * experts * 4, scores, experts, routing.softmax)
        for offset, count in strips(experts):
            value = Variable(load(FP32, scores + offset * 4, count))
            with when(bias > 0):
                value.set(value + load(FP32, bias + offset * 4, count))
            store(FP32, biased + offset * 4, _without_nan(value), count)
            store(FP32, eligible + offset * 4, filled(-torch.inf), count)

        size = experts // routing.groups
        for group in loop(0, routing.groups):
            best, second = _best_two(biased + group * size * 4, size)
            write(strengths + group * 4, _without_nan(best + second) if routing.group_rank == 2 else best)
        for _ in loop(0, routing.top_groups):
            first = _take_best(strengths, routing.groups) * size * 4
            copy(FP32, biased + first, FP32, eligible + first, size)

        total, places = Variable(_number(1e-20)), (token * routing.top_k, (token + 1) * routing.top_k)
        for place in loop(*places):
            expert = _take_best(eligible, experts)
            write(indices + place * 8, expert)
            write(gates + place * 4, read(scores + expert * 4, F32))
            total.set(total + read(scores + expert * 4, F32))
        for place in loop(*places):
            gate = read(gates + place * 4, F32)
            write(gates + place * 4, (gate / total if routing.normalize else gate) * routing.scaling)


def _score(logits: Value, scores: Value, experts: Value, softmax: bool) -> None:
    largest = _best_two(logits, experts)[0] if softmax else 0.0
    for offset, count in strips(experts):
        logit = load(FP32, logits + offset * 4, count)
        score = exp2((logit - largest) * LOG2_E) if softmax else 1 / (1 + exp2(logit * -LOG2_E))
        store(FP32, scores + offset * 4, score, count)
    if softmax:
        total = Variable(_number(0))
        for expert in loop(0, experts):
            total.set(total + read(scores + expert * 4, F32))
        for offset, count in strips(experts):
            store(FP32, scores + offset * 4, load(FP32, scores + offset * 4, count) / total, count)


def _best_two(values: Value, count: Value) -> tuple[Value, Value]:
    best, second = Variable(_number(-torch.inf)), Variable(_number(-torch.inf))
    for index in loop(0, count):
        value = read(values + index * 4, F32)
        second.set(maximum(second, minimum(value, best)))
        best.set(maximum(best, value))
    return best, second


def _take_best(values: Value, count: Value | int) -> Value:
    """The index of the largest value, the first of a tie, which is then struck out with NaN: -inf may be a score."""
    best, largest = Variable(0), Variable(_number(-torch.inf))
    for step in loop(0, count):
        index = count - 1 - step
        value = read(values + index * 4, F32)
        best.set(where(value >= largest, index, best))
        largest.set(maximum(largest, value))
    write(values + best * 4, _number(torch.nan))
    return best


def _without_nan(scores: Value) -> Value:
    """NaN ranks first, as in PyTorch's sort, and so reaches the gates."""
    return where(scores.equals(scores), scores, torch.inf)


def _number(value: float) -> Value:
    return Value(F32(value))
