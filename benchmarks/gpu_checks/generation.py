"""MTP drafting, batches and long prompts."""

from collections.abc import Iterator

import torch
from transformers import DynamicCache, GenerationConfig

from benchmarks import measure

from . import Card, Row, agreement

_WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}
_BFLOAT16_TOLERANCE = 3e-2


def check_drafting(card: Card) -> Iterator[Row]:
    model = card.model(num_nextn_predict_layers=1)
    prompt, drafting = measure.random_prompt(model, card.pick(32, 3)), {"use_mtp": True, "num_mtp_drafts": 1}

    # At this temperature the noise picks the token, so even a random MTP layer is accepted.
    outputs, noisy = [], {"do_sample": True, "temperature": 1e4, "top_k": 0, "max_new_tokens": card.pick(32, 3)}
    for extra in ({}, drafting):
        torch.manual_seed(0)
        outputs.append(model.generate(prompt, **noisy, **_WITH_LOGITS, **extra))
    plain, drafted = outputs
    assert torch.equal(drafted.sequences, plain.sequences), "drafting changed the sampled tokens"
    assert drafted.draft_statistics.acceptance_rate > 0.9, "drafts do not share the noise of sampling"
    yield agreement("Drafted logits", torch.stack(drafted.logits), torch.stack(plain.logits), _BFLOAT16_TOLERANCE)

    # Greedy drafts from a random layer are rejected, so each token takes one pass.
    step, drafted_step = (measure.decode_seconds(model, prompt, card.pick(64, 2), **extra) for extra in ({}, drafting))
    ratio = drafted_step / step
    yield Row("Draft and verify", f"{ratio:.2f} plain steps", f"{step * 1e3:.2f} ms a step", "1.3", ratio <= 1.3)


def check_batch_sizes(card: Card) -> Iterator[Row]:
    """Twice the rows may choose twice the experts, but must never take more than twice the time."""
    model, previous = card.model(), float("inf")
    for batch in card.pick([1, 2, 4, 8, 16, 32, 64], [2]):
        step = measure.decode_seconds(model, measure.random_prompt(model, card.pick(32, 2), batch), card.pick(24, 2))
        yield Row(f"Decode, {batch} rows", f"{batch / step:,.0f} tokens/s", "", "no cliff", step <= 2 * previous)
        previous = step


def check_continuous_batching(card: Card) -> Iterator[Row]:
    """Random weights have near ties, so each token is scored by a plain forward pass over the same text."""
    model, tokens = card.model(), card.pick(32, 2)
    prompts = [measure.random_prompt(model, n, seed=n)[0].tolist() for n in card.pick(range(1, 512, 32), (1, 3))]
    config = GenerationConfig(max_new_tokens=tokens, do_sample=False, eos_token_id=-1)
    best = []
    for prompt, result in zip(prompts, model.generate_batch(prompts, config).values(), strict=True):
        assert len(result.generated_tokens) == tokens, f"generate_batch failed: {result.error}"
        text = torch.tensor([prompt + result.generated_tokens], device=card.device)
        with torch.no_grad():
            logits = model(text[:, :-1], logits_to_keep=tokens).logits
        best.append(torch.cat([logits.gather(-1, text[:, -tokens:, None]), logits.amax(-1, keepdim=True)], -1))
    yield agreement("generate_batch, chosen logit against the best", *torch.cat(best).unbind(-1), _BFLOAT16_TOLERANCE)


@torch.no_grad()
def check_long_prompts(card: Card) -> Iterator[Row]:
    """A padded prompt after a cached one needs a mask, and is still within the memory of a plain one."""
    model, length = card.model(), card.pick(32768, 8)
    prompt, cache = measure.random_prompt(model, length), DynamicCache()
    mask = torch.ones_like(prompt).index_fill(1, torch.tensor([0], device=card.device), 0)
    expected = model(prompt[:, 1:], logits_to_keep=1, use_cache=False).logits
    if not card.is_rehearsal:
        torch.cuda.reset_peak_memory_stats(card.device)
    weights, cached = torch.cuda.memory_allocated(), length // 8
    model(prompt[:, :cached], mask[:, :cached], cache=cache, logits_to_keep=1)
    actual = model(prompt[:, cached:], mask, cache=cache, logits_to_keep=1).logits
    peak = (torch.cuda.max_memory_allocated() - weights) / measure.GB
    yield agreement("Padded prompt after a cached one", actual, expected, card.pick(0.1, _BFLOAT16_TOLERANCE))
    yield Row(f"Its peak memory at {length:,} tokens", f"{peak:.2f} GB above the weights", "", "3 GB", peak < 3)
