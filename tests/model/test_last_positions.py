"""The last feed-forward runs only for the positions that get logits, unless something would notice."""

import pytest
import torch

from modeling_deepseek_v3 import ops
from tests.support import assert_close, token_ids

IDS = token_ids(2, 12)


@pytest.fixture(autouse=True)
def routed(monkeypatch):
    """How many tokens each router has met."""
    counts, route = [], ops.route
    monkeypatch.setattr(ops, "route", lambda x, *rest: (counts.append(len(x)), route(x, *rest))[1])
    with torch.no_grad():
        yield counts


def test_the_kept_logits_and_the_cache_are_the_same(model, routed):
    whole, kept = model(IDS), model(IDS, logits_to_keep=3)
    assert routed[-1] == 2 * 3
    assert_close(kept.logits, whole.logits[:, -3:], 1e-5)
    assert torch.equal(kept.cache.layers[-1].keys, whole.cache.layers[-1].keys)


@pytest.mark.parametrize("output", ["output_last_hidden_state", "output_hidden_states"])
def test_hidden_states_are_whole_and_leave_the_logits_their_bits(model, routed, output):
    before, outputs = model(IDS, logits_to_keep=1), model(IDS, logits_to_keep=1, **{output: True})
    last = outputs.hidden_states[-1] if outputs.hidden_states else outputs.last_hidden_state
    assert_close(last, model.model(IDS).last_hidden_state, 1e-5)
    assert torch.equal(outputs.logits, before.logits)
    model(IDS, logits_to_keep=1)
    assert routed[-1] == 2  # though Transformers has left its hooks


def test_router_logits_have_every_position(model):
    assert len(model(IDS, logits_to_keep=1, output_router_logits=True).router_logits[-1]) == IDS.numel()


@pytest.mark.parametrize("name", ["norm", "layers.{}.mlp.gate", "layers.{}.mlp.shared_experts"])
def test_a_wrapper_sees_every_position(model, routed, name):
    name = name.format(model.config.num_hidden_layers - 1)
    model.model.set_submodule(name, torch.nn.Sequential(model.model.get_submodule(name)))
    model(IDS, logits_to_keep=1)
    assert routed[-1] == IDS.numel()


@pytest.mark.parametrize("name", ["", "norm", "layers.{}", "layers.{}.mlp.shared_experts.up_proj"])
def test_a_hook_sees_every_position(model, routed, name):
    model.model.get_submodule(name.format(model.config.num_hidden_layers - 1)).register_forward_hook(lambda *_: None)
    model(IDS, logits_to_keep=1)
    assert routed[-1] == IDS.numel()
