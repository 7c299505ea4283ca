"""Transformers' other ways to decode give stock's tokens."""

import copy

import pytest
import torch
from transformers import DynamicCache, StaticCache

from tests.support import assert_close, token_ids

WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 4},
        {"prefill_chunk_size": 4, "cache_implementation": "static"},
        {"num_beams": 3},
        {"do_sample": True, "top_k": 5},
    ],
    ids=str,
)
def test_padded_batches(model, stock, padded, arguments):
    outputs = []
    for each in (model, stock):
        torch.manual_seed(0)
        outputs.append(each.generate(**padded, **arguments, max_new_tokens=5, **WITH_LOGITS))
    assert torch.equal(outputs[0].sequences, outputs[1].sequences)
    assert_close(torch.stack(outputs[0].logits), torch.stack(outputs[1].logits))


@pytest.mark.parametrize("source", ["assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit"])
def test_other_sources_of_drafts(model, stock, predictable, source):
    prompt = token_ids(1, 4).repeat(1, 3)
    value = predictable if source == "assistant_model" else 2
    expected = stock.generate(prompt, max_new_tokens=8)
    assert torch.equal(model.generate(prompt, max_new_tokens=8, **{source: value}), expected)


def test_the_model_can_assist_another(model, stock):
    prompt = token_ids(1, 5)
    expected = stock.generate(prompt, max_new_tokens=8)
    assert torch.equal(stock.generate(prompt, max_new_tokens=8, assistant_model=model), expected)


@pytest.mark.parametrize("static", [False, True])
def test_copies_of_a_prompt_cache_go_their_own_ways(model, stock, static):
    shared = token_ids(1, 10)
    cache = StaticCache(model.config, 32) if static else DynamicCache()
    with torch.no_grad():
        model(shared, cache=cache)
    for seed in (1, 2):
        prompt = torch.cat([shared, token_ids(1, 6, seed)], 1)
        continued = model.generate(prompt, cache=copy.deepcopy(cache), max_new_tokens=4)
        assert torch.equal(continued, stock.generate(prompt, max_new_tokens=4))


def test_a_subclass_may_give_its_steps_other_inputs(fp8_folder, model):
    class Tempered(type(model)):
        def forward(self, input_ids=None, attention_mask=None, cache=None, temperatures=None, **others):
            return super().forward(input_ids, attention_mask, cache=cache, **others)

        def prepare_inputs_for_generation(self, input_ids, temperatures=None, **others):
            return {"temperatures": temperatures} | super().prepare_inputs_for_generation(input_ids, **others)

    tempered, ids = Tempered.from_pretrained(fp8_folder, dtype=torch.float32), token_ids(2, 5)
    actual = tempered.generate(ids, max_new_tokens=3, temperatures=torch.ones(2))
    assert torch.equal(actual, model.generate(ids, max_new_tokens=3))
