"""`generate_batch` gives each request the tokens that `generate` gives it alone."""

import pytest
import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig, GenerationMixin

from modeling_deepseek_v3 import ops
from tests.support import token_ids

NEW_TOKENS = 5
PROMPTS = [token_ids(1, length, seed=length)[0].tolist() for length in (11, 1, 30, 4)]
PROMPTS.append([*PROMPTS[2][:20], 7, 8])  # shares whole pages with an earlier prompt


@pytest.fixture(autouse=True)
def no_full_collection(monkeypatch):
    """Transformers collects garbage several times a call, which takes longer than the test."""
    monkeypatch.setattr("gc.collect", lambda: 0)


def batched(model, prompts, **settings):
    config = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(prompts, config, ContinuousBatchingConfig(**settings))
    return [result.generated_tokens for result in results.values()]


def alone(model, prompt):
    return model.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS)[0, -NEW_TOKENS:].tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_batch_tokens": 8, "page_size": 8},  # prompts arrive in pieces, beside requests that decode
        {"max_requests_per_batch": 2, "page_size": 4, "num_blocks": 16},  # requests wait for pages, and reuse them
    ],
    ids=str,
)
def test_tokens_equal_stocks(model, stock, settings):
    assert batched(model, PROMPTS, **settings) == [alone(stock, prompt) for prompt in PROMPTS]


def test_bfloat16_tokens_equal_those_of_generate(fp8_folder):
    model = AutoModelForCausalLM.from_pretrained(fp8_folder, dtype=torch.bfloat16)
    assert batched(model, PROMPTS) == [alone(model, prompt) for prompt in PROMPTS]


def test_a_history_is_never_expanded_however_many_requests_decode(model, monkeypatch):
    expanded_lengths, expand = set(), ops.expanded_attention
    monkeypatch.setattr(ops, "expanded_attention", lambda *x: expanded_lengths.add(x[1].shape[1]) or expand(*x))
    tokens = batched(model, PROMPTS[3:4] * 70, page_size=16)
    assert tokens == [alone(model, PROMPTS[3])] * 70
    assert expanded_lengths == {4, 16}  # the prompts, and Transformers' probe of the cache's shape


def test_there_is_no_mask_and_no_more_cache_than_the_requests_need(model):
    calls = []
    model.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True)
    batched(model, PROMPTS)
    assert all(call["attention_mask"] is None for call in calls)
    assert calls[-1]["cache"].max_tokens_read <= 2 * len(PROMPTS) * ContinuousBatchingConfig().page_size
    assert model.config._attn_implementation == "sdpa"


def test_a_kept_manager_is_not_sized_for_its_first_requests(model, monkeypatch):
    seen = []
    monkeypatch.setattr(
        GenerationMixin, "generate_batch", lambda _, inputs, config, settings, *rest: seen.append(settings)
    )
    for is_kept in (False, True):
        model.generate_batch(PROMPTS, GenerationConfig(max_new_tokens=NEW_TOKENS), persistent_manager=is_kept)
    assert [settings.num_blocks for settings in seen] == [7, None]
