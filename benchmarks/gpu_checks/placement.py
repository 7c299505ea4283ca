"""Models that are split over GPUs, CPU and disk. The rehearsal has the CPU stand for every GPU."""

from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

from benchmarks import measure
from benchmarks.gpu_checks import Card, Row, agreement
from modeling_deepseek_v3 import DeepseekV3ForCausalLM
from modeling_deepseek_v3.layers import experts

# The one MoE layer is the last, so that rounding in its experts cannot change any choice of experts.
SHAPE = {"num_hidden_layers": 2}
EXPERTS = "model.layers.1.mlp.experts"


def load(card: Card, device_map: Any, **arguments: Any) -> Any:
    folder = card.checkpoint(**SHAPE)
    return DeepseekV3ForCausalLM.from_pretrained(folder, dtype=card.dtype, device_map=device_map, **arguments)


@torch.no_grad()
def check_splits(card: Card) -> Iterator[Row]:
    gpu, whole = card.device, card.model(**SHAPE)
    other = torch.device("cuda", torch.cuda.device_count() - 1) if torch.cuda.device_count() > 1 else gpu
    places = [gpu, card.pick(other, gpu), "cpu", "disk"]
    spread = {f"{EXPERTS}.{index}": places[index % 4] for index in range(whole.config.n_routed_experts)}
    maps = {
        "experts on GPUs, CPU and disk": {"": gpu} | spread,
        "experts and embedding on the CPU": {"": gpu, EXPERTS: "cpu", "model.embed_tokens": "cpu"},
        "head on another device": {"": gpu, "lm_head": places[1] if other != gpu else "cpu"},
    }
    prompt = measure.random_prompt(whole, card.pick(4, 2))
    expected = whole(prompt).logits
    for name, device_map in list(maps.items())[: card.pick(None, 1)]:
        split = load(card, device_map)
        before = split.placement().usage
        yield agreement(f"logits, {name}", split(prompt).logits, expected, 2e-2)
        tokens = split.generate(prompt, max_new_tokens=card.pick(8, 1))
        assert tokens.shape[1] > prompt.shape[1] and split.placement().usage == before


def check_limits(card: Card) -> Iterator[Row]:
    """A plan for a card that holds only some experts keeps within its limit through a long prompt."""
    if card.is_rehearsal:
        return
    limit, length = 2**30, 2048
    torch.cuda.reset_peak_memory_stats(card.device)
    before = torch.cuda.memory_allocated(card.device)
    model = load(card, "auto", max_memory={card.device: limit, "cpu": "8GB"}, context=length)
    assert len(model.placement().experts(1)) == 2
    model.generate(measure.random_prompt(model, length), max_new_tokens=2)
    peak = torch.cuda.max_memory_allocated(card.device) - before
    yield Row("peak memory of a plan", f"{peak / measure.GB:.2f} GB", "", f"{limit / measure.GB:.2f} GB", peak <= limit)


@torch.no_grad()
def check_streaming(card: Card) -> Iterator[Row]:
    """The rule that picks between the CPU's kernels and a copy to the GPU, beside each of the two alone."""
    model = load(card, {"": card.device, EXPERTS: "cpu"})
    layer = model.model.layers[1].mlp
    for length in card.pick((1, 256, 4096), (2,)):
        x = torch.randn(length, model.config.hidden_size, dtype=card.dtype, device=card.device)
        _, gates, indices = layer.gate(x)
        outputs, times = [], []
        for speed in (experts._FLOPS_PER_THREAD, float("inf"), 0.0):
            with mock.patch.object(experts, "_FLOPS_PER_THREAD", speed):
                outputs.append(layer.experts(x, indices, gates))
                times.append(card.seconds(partial(layer.experts, x, indices, gates), repeats=2) * 1e3)
        yield agreement(f"streamed experts, {length} tokens", outputs[2], outputs[1], 8e-2)  # a GPU may quantize x
        chosen, on_cpu, streamed = times
        beside = f"CPU {on_cpu:.1f} ms, streamed {streamed:.1f} ms"
        met = chosen <= 1.5 * min(on_cpu, streamed)
        yield Row(f"experts in RAM, {length} tokens", f"{chosen:.1f} ms", beside, "1.5× the better", met)
