"""Each Triton kernel against the reference, computed in FP32 on the same inputs."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from modeling_deepseek_v3 import ops
from modeling_deepseek_v3.formats.gguf import SplitUpProjection
from modeling_deepseek_v3.ops import Routing, Slots, Weight, reference
from tests.formats.samples import FORMATS

from . import Card, Row, agreement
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

_ROUNDED = 1e-2  # a few roundings to BF16
_QUANTIZED = 4e-2  # e4m3 keeps three bits, which leaves an error of 2.7% in each product of such activations


def check_linear(card: Card) -> Iterator[Row]:
    # Partial blocks on either axis, and a shape that cuBLAS takes on Hopper.
    for shape in card.pick([(576, 7168), (2048, 10944), (1536, 7168)], [(24, 40)]):
        matrix = weight(card, *shape, ue8m0=shape[0] == 576)
        assert torch.equal(ops.dequantize(matrix, card.dtype), reference.dequantize(matrix, card.dtype))
        for rows in card.pick((1, 5, 64, 1000), (1, 70)):
            x, name = normal(card, rows, shape[1]), f"linear, {rows} × {shape[0]} × {shape[1]}"
            tolerance = _QUANTIZED if rows > 64 else _ROUNDED
            yield agreement(name, ops.linear(x, matrix), reference.linear(x.float(), matrix), tolerance)
    x = x.float()
    yield agreement("linear, FP32", ops.linear(x, matrix), reference.linear(x, matrix), 1e-5)


def check_experts(card: Card) -> Iterator[Row]:
    count, top_k = card.pick((16, 4), (3, 2))
    for name, options in {"FP8": {}, "BF16": {"fp8": False}, "FP8 with adapters": {"rank": 8}}.items():
        weights = {index: feed_forward(card, **options) for index in range(count) if index != 1}
        for tokens in card.pick((1, 24, 600), (2,)):
            x, chosen = normal(card, tokens, widths(card).hidden), choices(card, tokens, count, top_k)
            actual, expected = ops.experts(x, *chosen, weights), reference.experts(x.float(), *chosen, weights)
            assert torch.equal(actual, ops.experts(x, *chosen, weights)), "the same input gave other bits"
            tolerance = 1.5 * _QUANTIZED if tokens == 600 and name != "BF16" else _ROUNDED
            yield agreement(f"experts, {name}, {tokens} tokens", actual, expected, tolerance)


def check_grouped_gradients(card: Card) -> Iterator[Row]:
    hidden, width = widths(card)[:2]
    bounds = torch.tensor(card.pick([0, 300, 300, 777], [0, 3, 3, 7]), device=card.device)
    x, narrow = normal(card, int(bounds[-1]), hidden), normal(card, int(bounds[-1]), 8)
    kernels = ops.backend(x)
    weights = {group: weight(card, hidden, width) for group in range(3)}
    actual, expected = (
        kernels.grouped_linear(x, weights, bounds, True),
        reference.grouped_linear(x.float(), weights, bounds, True),
    )
    yield agreement("input gradient through FP8 experts", actual, expected, _ROUNDED)
    expected = reference.grouped_outer(narrow.float(), x.float(), bounds, torch.float32)
    yield agreement("adapter gradients", kernels.grouped_outer(narrow, x, bounds, torch.float32), expected, 1e-4)


def check_packed_formats(card: Card) -> Iterator[Row]:
    """Every format under the two loops of decoding. Under all the loops they would take minutes to compile."""
    for name in card.pick(list(FORMATS), ["Q4_0", "awq"]):
        matrix = packed_weight(card, FORMATS[name], *card.pick((576, 7168), (8, 32)))
        assert torch.equal(ops.dequantize(matrix, card.dtype), reference.dequantize(matrix, card.dtype)), name
        inputs = [normal(card, rows, matrix.shape[1]) for rows in (1, 5)]
        actual, expected = torch.cat([ops.linear(x, matrix) for x in inputs]), torch.cat(inputs).float()
        yield agreement(f"linear, {name}", actual, reference.linear(expected, matrix), _ROUNDED)


def check_packed_experts(card: Card) -> Iterator[Row]:
    count, top_k = card.pick((4, 2), (2, 2))
    for name in card.pick(["int4", "Q4_K", "awq"], ["int4"]):
        weights = {index: packed_feed_forward(card, FORMATS[name]) for index in range(count)}
        for tokens in card.pick((1, 24, 600), (2,)):
            x, chosen = normal(card, tokens, weights[0].gate.shape[1]), choices(card, tokens, count, top_k)
            actual, expected = ops.experts(x, *chosen, weights), reference.experts(x.float(), *chosen, weights)
            yield agreement(f"experts, {name}, {tokens} tokens", actual, expected, _ROUNDED)
        downs, bounds = {1: weights[1].down}, torch.tensor([0, 1, len(x)], device=card.device)
        actual = ops.backend(x).grouped_linear(x, downs, bounds, True)
        expected = reference.grouped_linear(x.float(), downs, bounds, True)
        yield agreement(f"input gradient through {name} experts", actual, expected, _ROUNDED)


def check_split_up_projection(card: Card) -> Iterator[Row]:
    heads, keys, rank, plain, value = card.pick((16, 1500, 512, 128, 128), (1, 9, 32, 32, 16))
    to_latent = packed_weight(card, FORMATS["Q5_0"], heads * rank, plain)
    to_value = packed_weight(card, FORMATS[card.pick("Q4_K", "Q4_0")], heads * value, rank)
    up = Weight(
        to_latent.data, to_value.parts, SplitUpProjection(to_latent.format, to_value.format, plain, value, rank)
    )
    tensors = normal(card, 1, 1, heads, plain + 16), normal(card, 1, keys, rank), normal(card, 1, keys, 16)
    mask = causal(card, 1, 1, keys)
    expected = reference.absorbed_attention(*(x.float() for x in tensors), up, mask, 0.05)
    yield agreement("decode, GGUF's kv_b_proj", ops.latent_attention(*tensors, up, mask, 0.05), expected, 2 * _ROUNDED)


def check_routing(card: Card) -> Iterator[Row]:
    hidden, experts = widths(card).hidden, card.pick(256, 16)
    matrix, bias = weight(card, experts, hidden, fp8=False).data, normal(card, experts).float() * 0.1 - 5
    for tokens in card.pick((1, 1000), (1,)):
        arguments = normal(card, tokens, hidden), matrix, bias, Routing(8, 8, 4, 2, False, True, 2.5)
        (logits, gates, indices), expected = ops.route(*arguments), reference.route(*arguments)
        agrees = (indices == expected[2]).all(1)
        assert agrees.float().mean() > 0.97, "other experts were chosen, and not only at near ties"
        yield agreement(f"router logits, {tokens} tokens", logits, expected[0], 1e-4)
        yield agreement(f"gates, {tokens} tokens", gates[agrees], expected[1][agrees], 1e-4)


def check_attention(card: Card) -> Iterator[Row]:
    keys, (*_, plain, rotary, value) = card.pick(1500, 9), widths(card)
    valid = torch.arange(keys, device=card.device) >= torch.tensor([[0], [keys // 2]], device=card.device)
    for queries, heads in card.pick([(1, 16), (2, 16), (3, 128)], [(2, 2)]):
        *tensors, up = latent_history(card, 2, queries, heads, keys)
        mask = causal(card, 2, queries, keys)._replace(valid=valid)
        expected = reference.absorbed_attention(*(x.float() for x in tensors), up, mask, 0.1)
        actual = ops.latent_attention(*tensors, up, mask, 0.1)
        yield agreement(f"decode, {queries} queries, {heads} heads", actual, expected, 2 * _ROUNDED)
    tensors = [normal(card, 2, keys, *rest) for rest in [(2, plain + rotary), (2, plain + value), (rotary,)]]
    for name, mask in {
        "causal": causal(card, 2, keys, keys),
        "padded": causal(card, 2, keys, keys)._replace(valid=valid),
    }.items():
        expected, _ = reference.attention_with_weights(*(x.float() for x in tensors), mask, 0.1)
        yield agreement(f"prefill, {name}", ops.expanded_attention(*tensors, mask, 0.1), expected, _ROUNDED)


def check_norm_and_rope(card: Card) -> Iterator[Row]:
    (hidden, _, rank, plain, rotary, _), length = widths(card), card.pick(33, 2)
    norm = normal(card, length, hidden), normal(card, length, hidden), normal(card, hidden), 1e-6
    yield agreement(
        "residual and RMSNorm", torch.cat(ops.add_rms_norm(*norm)), torch.cat(reference.add_rms_norm(*norm)), _ROUNDED
    )

    query, joined = normal(card, 2, length, card.pick(128, 2), plain + rotary), normal(card, 2, length, rank + rotary)
    angles, results = normal(card, 1, length, rotary // 2).float(), []
    for backend in (reference, ops):
        slots = Slots(*(query.new_zeros(2, 40, width) for width in (rank, rotary)), torch.tensor(3, device=card.device))
        rotated = backend.rope_and_store(
            query, *joined.split([rank, rotary], -1), angles.cos(), angles.sin(), True, slots
        )
        results.append((rotated, torch.cat(slots[:2], -1)))
    for name, expected, actual in zip(("RoPE", "cache write"), *results, strict=True):
        yield agreement(name, actual, expected, _ROUNDED)


def check_far_offsets_and_other_devices(card: Card) -> Iterator[Row]:
    hidden = widths(card).hidden
    x, matrix = normal(card, card.pick(2**31 // hidden + 101, 3), hidden), weight(card, 64, hidden)
    expected = reference.linear(x[-64:].float(), matrix)
    yield agreement("rows past element 2³¹", ops.linear(x, matrix)[-64:], expected, _QUANTIZED)
    if torch.cuda.device_count() > 1:
        other = replace(card, device=torch.device("cuda:1"))
        x, chosen, weights = normal(other, 9, hidden), choices(other, 9, 2, 2), {0: feed_forward(other)}
        expected = reference.experts(x.float(), *chosen, weights)
        yield agreement("experts on a GPU that is not current", ops.experts(x, *chosen, weights), expected, _ROUNDED)
