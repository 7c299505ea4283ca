"""The switch that keeps activations exact where they meet integer weights."""

import json

import pytest
import torch

from modeling_deepseek_v3 import ConfigError
from modeling_deepseek_v3.ops import cpu
from tests.support import token_ids

IDS = token_ids(1, 3)
STEPS = {"max_new_tokens": 14, "min_new_tokens": 14, "do_sample": False, "output_logits": True}

pytestmark = pytest.mark.skipif(not cpu.target.HAS_BYTE_DOTS, reason="this processor keeps exact activations")


@pytest.fixture
def small(write):
    return write(types=("Q4_0",), mtp=False)


def logits(model, **options):
    return torch.stack(model.generate(IDS, **STEPS, return_dict_in_generate=True, **options).logits)


def test_the_switch_holds_from_loading_and_when_set_after_a_capture(small, monkeypatch):
    model = small.load(dtype=torch.bfloat16)
    rounded = logits(model)
    assert torch.equal(rounded, logits(model, disable_compile=True))

    monkeypatch.setattr(cpu.product, "can_round", lambda decoder: pytest.fail("The switch was not honoured"))
    exact = logits(small.load(dtype=torch.bfloat16, exact_activations=True))
    model.config.exact_activations = True
    assert torch.equal(logits(model), exact)
    assert not torch.equal(rounded, exact)


def test_the_switch_reaches_a_new_mtp_layer(small):
    model = small.load(dtype=torch.bfloat16)
    head = model.add_mtp().shared_head.head
    assert head.operand().may_round_input
    model.config.exact_activations = True
    assert not head.operand().may_round_input


def test_only_a_truth_value_is_taken(small):
    with pytest.raises(ConfigError, match="exact_activations"):
        small.load(exact_activations="false")


def test_a_compiled_model_rounds_as_an_eager_one(small):
    projection, x = small.load(dtype=torch.bfloat16).lm_head, torch.randn(2, 256).bfloat16()
    with torch.no_grad():
        assert torch.equal(torch.compile(projection, backend="eager", fullgraph=True)(x), projection(x))


@pytest.mark.parametrize("is_exact", [False, True])
def test_it_is_saved_only_when_on(small, is_exact, tmp_path):
    small.load(exact_activations=is_exact).config.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()).get("exact_activations") == (is_exact or None)
