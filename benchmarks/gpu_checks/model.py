"""The whole model: against stock, captured against uncaptured, and compiled."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import StaticCache

from benchmarks import measure
from modeling_deepseek_v3.generation import captured

from . import Card, Row, agreement

# The one MoE layer is the last, so that a near tie in routing changes one token's logits and no more.
SHAPE = {"num_hidden_layers": 2}


@torch.no_grad()
def check_logits(card: Card) -> Iterator[Row]:
    model, stock = card.model(**SHAPE), card.stock(**SHAPE).float()
    prompt = measure.random_prompt(model, card.pick(48, 3))
    expected, first = stock(prompt).logits, model(prompt[:, :-1], use_cache=True)
    if not card.is_rehearsal:
        torch.cuda.set_sync_debug_mode("error")  # a step that waits for the device raises
    last = model(prompt[:, -1:], cache=first.cache)
    if not card.is_rehearsal:
        torch.cuda.set_sync_debug_mode("default")
    yield agreement("BF16 logits against stock's FP32", torch.cat([first.logits, last.logits], 1), expected, 5e-2)


def check_capture(card: Card) -> Iterator[Row]:
    model = card.model(**SHAPE)

    def compare(name: str, batch: int, tokens: int, **options: Any) -> Row:
        prompt = measure.random_prompt(model, card.pick(32, 2), batch)
        mask = (torch.arange(prompt.shape[1]) >= torch.arange(batch)[:, None]).to(prompt)
        options |= {"attention_mask": mask, "max_new_tokens": card.pick(tokens, 2)}
        replayed, plain = (model.generate(prompt, disable_compile=off, **options) for off in (False, True))
        assert torch.equal(replayed, plain), f"{name}: a graph gave other tokens"
        return Row(f"graph, {name}", "same tokens")

    yield compare("one sequence", 1, 16)
    assert card.is_rehearsal or captured._captures[model].kept[range(2)].graphs, "no graph was captured"
    if not card.is_rehearsal:
        yield compare("padded batch that outgrows its buffers", 8, 300)
        yield compare("static cache", 2, 16, cache_implementation="static")
        yield compare("several queries", 1, 16, prompt_lookup_num_tokens=3)
        for expert in model.model.layers[1].mlp.experts:
            expert.up_proj.set_weight(expert.gate_proj.operand()._replace(data=expert.gate_proj.weight.clone()))
        yield compare("after new weights", 1, 16)


@torch.no_grad()
def check_compile(card: Card) -> Iterator[Row]:
    model = card.model(**SHAPE, n_routed_experts=card.pick(8, 2))
    prompt, cache = measure.random_prompt(model, 3), StaticCache(model.config, 8)
    model(prompt[:, :2], cache=cache)
    logits = torch.compile(model, fullgraph=True, backend=card.pick("inductor", "eager"))(
        prompt[:, 2:], cache=cache
    ).logits
    cache.crop(-1)
    yield agreement("torch.compile(fullgraph=True)", logits, model(prompt[:, 2:], cache=cache).logits, 5e-2)
