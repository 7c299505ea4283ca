"""The kernels' speed, beside the card's measured limits and PyTorch's own kernels."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling_deepseek_v3 import ops
from modeling_deepseek_v3.generation.graphs import capture_cuda_graph
from modeling_deepseek_v3.ops import SwiGLU, Weight
from tests.formats.samples import FORMATS

from . import Card, Row
from ._operands import (
    causal,
    choices,
    feed_forward,
    latent_history,
    normal,
    packed_feed_forward,
    packed_weight,
    weight,
    widths,
)

TERA = 1e12
_REPLAYS = 10


def seconds(card: Card, work: Callable[[], object]) -> float:
    """On the device, as in a captured step: replayed, and so without the time that Python takes to launch."""
    if card.is_rehearsal:
        return card.seconds(work)
    _, replay = capture_cuda_graph(work, card.device)
    return card.seconds(lambda: [replay() for _ in range(_REPLAYS)]) / _REPLAYS


@cache
def copy_bandwidth(card: Card) -> float:
    """Bytes read and written in a second."""
    source, target = normal(card, 2, card.pick(2**29, 64))
    return 2 * source.nbytes / seconds(card, partial(target.copy_, source))


def _against_copying(card: Card, name: str, nbytes: float, time: float, share: float = 0) -> Row:
    rate, limit = nbytes / time, copy_bandwidth(card)
    measured, target = f"{rate / TERA:.2f} TB/s, {rate / limit:.0%}", f"{share:.0%}" if share else ""
    return Row(name, measured, f"copy: {limit / TERA:.2f} TB/s", target, rate >= share * limit)


def check_linear(card: Card) -> Iterator[Row]:
    rows, outputs, inputs = card.pick((4096, 7168, 16384), (68, 16, 32))
    matrix, x = weight(card, outputs, inputs), normal(card, rows, inputs)
    for few in card.pick((1, 16, 64), (1,)):
        time = seconds(card, partial(ops.linear, x[:few], matrix))
        yield _against_copying(card, f"FP8 linear, {few} rows", matrix.data.nbytes, time)

    def tflops(work: Callable[[], object]) -> float:
        return 2 * rows * outputs * inputs / seconds(card, work) / TERA

    plain = f"BF16: {tflops(partial(F.linear, x, ops.dequantize(matrix, card.dtype))):,.0f} TFLOPS"
    with patch("modeling_deepseek_v3.ops.cuda.projections.suits_cublas", return_value=False):
        yield Row("FP8 linear, Triton alone", f"{tflops(partial(ops.linear, x, matrix)):,.0f} TFLOPS", plain)
    ours = tflops(partial(ops.linear, x, matrix))
    yield Row(f"FP8 linear, {rows} × {outputs} × {inputs}", f"{ours:,.0f} TFLOPS", plain, "1,100", ours >= 1100)


def check_experts(card: Card) -> Iterator[Row]:
    count, top_k = card.pick((256, 8), (2, 2))
    weights = {index: feed_forward(card) for index in range(count)}
    expert_bytes = sum(matrix.data.nbytes for matrix in weights[0])
    for tokens in card.pick((1, 4, 16, 128), (1,)):
        x, (indices, gates) = normal(card, tokens, widths(card).hidden), choices(card, tokens, count, top_k)
        time = seconds(card, partial(ops.experts, x, indices, gates, weights))
        yield _against_copying(card, f"V3 experts, {tokens} tokens", len(indices.unique()) * expert_bytes, time, 0.75)

    tokens = card.pick(8192, 3)
    inputs = normal(card, tokens, widths(card).hidden), *choices(card, tokens, count, top_k)
    gate, up, down = (ops.dequantize(matrix, card.dtype) for matrix in weights[0])
    gate_up, down = torch.cat([gate, up]).repeat(count, 1, 1), down.repeat(count, 1, 1)
    ours = card.seconds(partial(ops.experts, *inputs, weights))
    theirs = card.seconds(partial(_grouped_mm_experts, *inputs, gate_up, down))
    measured, beside = f"{ours * 1e3:.1f} ms, {theirs / ours:.2f}×", f"BF16 grouped_mm: {theirs * 1e3:.1f} ms"
    yield Row(f"V3 experts, {tokens:,} tokens", measured, beside, "2×", theirs >= 2 * ours)


def check_packed_experts(card: Card) -> Iterator[Row]:
    count, top_k = card.pick((256, 8), (2, 2))
    for name, share in card.pick({"int4": 0.7, "Q4_K": 0}, {"int4": 0.7}).items():
        expert = packed_feed_forward(card, FORMATS[name])
        weights = {index: SwiGLU(*map(_copy, expert)) for index in range(count)}
        for tokens in card.pick((1, 4, 16, 128), (1,)):
            x, (indices, gates) = normal(card, tokens, expert.gate.shape[1]), choices(card, tokens, count, top_k)
            time = seconds(card, partial(ops.experts, x, indices, gates, weights))
            nbytes = len(indices.unique()) * sum(map(_bytes, expert))
            yield _against_copying(card, f"V3 experts, {name}, {tokens} tokens", nbytes, time, share)


def check_packed_linear(card: Card) -> Iterator[Row]:
    """The matrix is larger than an H100's L2 cache in every format."""
    for name in card.pick(list(FORMATS), ["Q4_0"]):
        matrix = packed_weight(card, FORMATS[name], *card.pick((32768, 7168), (8, 32)))
        time = seconds(card, partial(ops.linear, normal(card, 1, matrix.shape[1]), matrix))
        yield _against_copying(card, f"{name} linear, 1 row", _bytes(matrix), time)


def _copy(matrix: Weight) -> Weight:
    return Weight.of(matrix.format, [part.clone() for part in matrix.parts])


def _bytes(matrix: Weight) -> int:
    return sum(part.nbytes for part in matrix.parts)


def _grouped_mm_experts(x: Tensor, indices: Tensor, gates: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    chosen, pairs = indices.flatten().sort()
    ends = torch.searchsorted(chosen, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = F.grouped_mm(x[pairs // indices.shape[1]], gate_up.mT, offs=ends).chunk(2, -1)
    outputs = F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends)[pairs.argsort()]
    return (outputs.view(*indices.shape, -1) * gates[..., None].to(x.dtype)).sum(1)


def check_attention(card: Card) -> Iterator[Row]:
    (batch, keys), (_, _, rank, plain, rotary, value) = card.pick((64, 8192), (1, 8)), widths(card)

    def decode(heads: int) -> float:
        operands = *latent_history(card, batch, 1, heads, keys), causal(card, batch, 1, keys), 0.1
        return seconds(card, partial(ops.latent_attention, *operands))

    rate = batch * keys * (rank + rotary) * card.dtype.itemsize / decode(card.pick(16, 1)) / TERA
    yield Row(
        "MLA decode, 16 heads", f"{rate:.2f} TB/s", f"copy: {copy_bandwidth(card) / TERA:.2f} TB/s", "2", rate >= 2
    )
    rate = 2 * batch * keys * 128 * (2 * rank + rotary) / decode(card.pick(128, 1)) / TERA
    yield Row("MLA decode, 128 heads", f"{rate:.0f} TFLOPS", "", "400", rate >= 400)

    heads, mask = card.pick(16, 1), causal(card, 1, keys, keys)._replace(is_plain_causal=True)
    tensors = [normal(card, 1, keys, *rest) for rest in [(heads, plain + rotary), (heads, plain + value), (rotary,)]]
    ours, theirs = (
        heads
        * keys**2
        * (plain + rotary + value)
        / card.seconds(partial(backend.expanded_attention, *tensors, mask, 0.1))
        for backend in (ops, ops.reference)
    )
    yield Row(f"prefill attention, {keys:,} tokens", f"{ours / TERA:.0f} TFLOPS", f"SDPA: {theirs / TERA:.0f} TFLOPS")
