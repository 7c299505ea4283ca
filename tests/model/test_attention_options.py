"""Which keys a query sees, and which function attends. Stock is the oracle."""

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM, DynamicCache, StaticCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from modeling_deepseek_v3 import UnsupportedError
from tests.support import assert_close, stock_model, token_ids, write_checkpoint

IDS = token_ids(2, 12)
GAP = torch.cat([torch.arange(6), torch.arange(20, 26)])[None]
PADDING = (torch.arange(12) >= torch.tensor([[0], [3]])).long()


@pytest.mark.parametrize("use_cache", [None, False])
@torch.no_grad()
def test_a_gap_in_the_positions_cuts_only_without_a_cache(model, stock, use_cache):
    assert_close(*(each(IDS, position_ids=GAP, use_cache=use_cache).logits for each in (model, stock)), 1e-5)


@pytest.mark.parametrize("term", ["balance_loss", "mtp_loss"])
@pytest.mark.parametrize("options", [{"use_cache": True}, {"use_cache": False, "is_causal": False}], ids=str)
@torch.no_grad()
def test_auxiliary_losses_cut_where_attention_does(model, term, options):
    def loss(**arguments):
        return model(IDS, position_ids=GAP, labels=IDS, **{f"{term}_weight": 1.0}, **arguments)[term]

    model.load_mtp()
    assert_close(loss(**options), loss(attention_mask=torch.ones_like(IDS), **options), 1e-6)
    assert not torch.isclose(loss(**options), loss(use_cache=False), 1e-4)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    "inputs", [{}, {"attention_mask": PADDING}, {"position_ids": GAP, "use_cache": False}], ids=["", "padded", "gap"]
)
def test_attention_in_both_directions(model, stock, inputs, gradients):
    with torch.set_grad_enabled(gradients):
        assert_close(*(each(IDS, is_causal=False, **inputs).logits for each in (model, stock)), 1e-5)


@torch.no_grad()
def test_a_config_may_ask_for_both_directions(tmp_path):
    stock = stock_model(write_checkpoint(tmp_path, is_causal=False))
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)

    def logits(model, cache):
        return torch.cat([model(part, cache=cache).logits for part in IDS.split(9, 1)], 1)

    for cache in (DynamicCache(), StaticCache(model.config, 16)):
        assert_close(logits(model, cache), logits(stock, DynamicCache()), 1e-5)
    with pytest.raises(UnsupportedError, match="is_causal"):
        model.generate(IDS, max_new_tokens=3, use_mtp=True)


@pytest.fixture
def register(monkeypatch):
    """Registers a function that differs from plain attention, and gives the list of its calls."""
    calls = []

    def sharper(module, query, key, value, attention_mask, scaling, **kwargs):
        calls.append({"query": query, "key": key, "value": value, "mask": attention_mask, **kwargs})
        return sdpa_attention_forward(module, query, key, value, attention_mask, scaling=2 * scaling, **kwargs)

    def register(name, mask):
        monkeypatch.setitem(AttentionInterface._global_mapping, name, sharper)
        if mask:
            monkeypatch.setitem(AttentionMaskInterface._global_mapping, name, mask)
        return calls

    return register


@pytest.mark.parametrize(
    ("name", "mask"), [("mine", None), ("mine", sdpa_mask), ("mine", eager_mask), ("sdpa", None), ("eager", None)]
)
@torch.no_grad()
def test_a_registered_function_gets_what_stock_gives_it(fp8_folder, register, name, mask):
    calls = register(name, mask)
    model = AutoModelForCausalLM.from_pretrained(fp8_folder, dtype=torch.float32, attn_implementation=name)
    stock = stock_model(fp8_folder, attn_implementation=name)
    assert_close(*(each(IDS, attention_mask=PADDING, extra=7).logits for each in (model, stock)), 1e-5)
    assert len(calls) == 6
    torch.testing.assert_close(calls[0], calls[3], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"cache_implementation": "static"}, {"use_mtp": True, "num_mtp_drafts": 2}], ids=str
)
def test_a_registered_function_serves_every_step(fp8_folder, register, options):
    register("mine", sdpa_mask)
    model = AutoModelForCausalLM.from_pretrained(fp8_folder, dtype=torch.float32, attn_implementation="mine")
    inputs = {"attention_mask": PADDING, "max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    expected = stock_model(fp8_folder, attn_implementation="mine").generate(IDS, **inputs).logits
    assert_close(torch.stack(model.generate(IDS, **inputs, **options).logits), torch.stack(expected), 1e-5)
