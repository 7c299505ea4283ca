"""No kernel stands in for a module whose class was patched, or whose calls a global hook waits for."""

import functools
from collections import Counter

import peft
import pytest
import torch
from torch import nn
from torch.nn.modules import module as torch_module
from transformers import AutoModelForCausalLM

from modeling_deepseek_v3 import UnsupportedError
from tests.support import assert_close, stock_model, token_ids, write_checkpoint

IDS = token_ids(2, 6)


def halve_outputs(monkeypatch, cls, method):
    original = getattr(cls, method)
    monkeypatch.setattr(cls, method, functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs) / 2))


@pytest.mark.parametrize("method", ["forward", "__call__", "_call_impl"])
@pytest.mark.parametrize("name", ["layers.0.mlp.down_proj", "layers.0.mlp", "norm", "embed_tokens"])
@torch.no_grad()
def test_a_patched_class_runs(model, monkeypatch, name, method):
    """Stock is no oracle here: its routed experts are no modules. A hook on each instance is."""
    cls, before = type(model.model.get_submodule(name)), model(IDS).logits
    with monkeypatch.context() as patches:
        halve_outputs(patches, cls, method)
        patched = model(IDS).logits
    assert torch.equal(model(IDS).logits, before)
    for module in model.modules():
        if type(module) is cls:
            module.register_forward_hook(lambda _, __, output: output / 2)
    assert_close(patched, model(IDS).logits, 1e-5)


@pytest.mark.parametrize("cls", [nn.Linear, nn.Identity, peft.tuners.lora.Linear])
@torch.no_grad()
def test_a_patched_class_within_an_adapter_runs(model, monkeypatch, cls):
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    halve_outputs(monkeypatch, cls, "forward")
    patched = adapted(IDS).logits
    with torch_module.register_module_forward_hook(lambda *_: None):  # every module is called
        assert_close(patched, adapted(IDS).logits, 1e-5)


@pytest.mark.filterwarnings("ignore:.*backward hook", "ignore:For backward hooks")
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_a_global_hook_fires_for_each_module_that_it_does_in_stock(bf16_folder, stock, monkeypatch, kind):
    monkeypatch.setattr(torch_module, "_global_is_full_backward_hook", None)  # PyTorch never resets it

    def fired(model):
        names, calls = {module: name for name, module in model.named_modules()}, Counter()
        with getattr(torch_module, f"register_module_{kind}")(lambda module, *_: calls.update([names[module]])):
            torch.autograd.grad(model(IDS, labels=IDS).loss, model.model.embed_tokens.weight)
        return {name: count for name, count in calls.items() if "proj" in name or "norm" in name or "head" in name}

    ours, expected = fired(AutoModelForCausalLM.from_pretrained(bf16_folder, dtype=torch.float32)), fired(stock)
    assert {name: count for name, count in ours.items() if ".experts." not in name} == expected
    assert any(".experts." in name for name in ours)


STOCKS_WAYS = {
    "nn.Linear.forward": lambda model, patches: halve_outputs(patches, nn.Linear, "forward"),
    "rope_interleave": lambda model, patches: setattr(model.config, "rope_interleave", False),
    "experts.act_fn": lambda model, patches: setattr(model.model.layers[1].mlp.experts, "act_fn", nn.Tanh()),
}


@pytest.mark.parametrize("name", STOCKS_WAYS)
@torch.no_grad()
def test_a_change_that_stock_honours_gives_stocks_logits(tmp_path, name):
    dense = {"first_k_dense_replace": 3} if name == "nn.Linear.forward" else {}  # stock's experts are no nn.Linear
    folder, logits = write_checkpoint(tmp_path, fp8=False, **dense), []
    for model in AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), stock_model(folder):
        before = model(IDS).logits
        with pytest.MonkeyPatch.context() as patches:
            STOCKS_WAYS[name](model, patches)
            logits.append(model(IDS).logits)
        assert not torch.allclose(logits[-1], before, atol=1e-2)
    assert_close(*logits)


def test_an_attention_module_that_alone_claims_not_to_be_causal_is_refused(model):
    model.model.layers[0].self_attn.is_causal = False
    with pytest.raises(UnsupportedError, match="is_causal"):
        model(IDS)
    assert model(IDS, is_causal=False).logits.isfinite().all()
