"""Adapters between our model, stock's and the peft-free reader."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model_state_dict
from peft.utils import save_and_load
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from modeling_deepseek_v3 import CheckpointError, UnsupportedError
from modeling_deepseek_v3.training.adapters import read_adapter
from modeling_deepseek_v3.training.load import update_router_bias
from tests.support import assert_close, assert_same_bits, dequantized, read_tensors, relative_error, token_ids
from tests.training.adapting import PROJECTIONS, adapted, adapted_modules, logits

IDS = token_ids(2, 12)
WEIGHTS = "adapter_model.safetensors"
STOCKS = {
    "list": {"target_modules": PROJECTIONS},
    "all-linear": {"target_modules": "all-linear", "use_rslora": True},
    "gate-and-up": {"target_modules": ["o_proj"], "target_parameters": ["mlp.experts.gate_up_proj"]},
    "one-layer": {"target_parameters": ["2.mlp.experts.down_proj"], "alpha_pattern": {"experts.down_proj": 20}},
}
OURS = {
    "default": {},
    "rslora": {"use_rslora": True},
    "patterns": {"rank_pattern": {"gate_proj": 2, "up_proj": 2}, "alpha_pattern": {"down_proj": 20}},
    "router": {"target_modules": ["gate", "o_proj"]},
    "dora": {"target_modules": ["kv_b_proj", "shared_experts.up_proj"], "use_dora": True},
    "tables": {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["lm_head", "gate"]},
}


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def merged_by_the_reader(fp8_folder, folder):
    model = load(fp8_folder)
    updates, replacements = read_adapter(folder, model.config.architecture)
    tensors = dequantized(read_tensors(fp8_folder)) | replacements
    tensors |= {name: update.merged(tensors[name]) for name, update in updates.items()}
    del model.config.quantization_config
    plain = AutoModelForCausalLM.from_config(model.config, dtype=torch.float32)
    assert not plain.load_state_dict(tensors, strict=False).missing_keys
    return plain


@pytest.mark.filterwarnings("error:.*(adapter keys|did not match)")
@pytest.mark.parametrize("settings", STOCKS.values(), ids=STOCKS)
def test_stocks_fused_adapters_load(model, stock, fp8_folder, tmp_path, settings):
    theirs = adapted(copy.deepcopy(stock), **copy.deepcopy(settings))
    theirs.save_pretrained(tmp_path)
    expected = logits(theirs, IDS)
    assert any(".experts.lora_A" in name for name in load_file(tmp_path / WEIGHTS))
    assert relative_error(logits(model, IDS), expected) > 0.01

    ours = PeftModel.from_pretrained(model, tmp_path, low_cpu_mem_usage=True)
    assert_close(logits(ours, IDS), expected)
    assert_close(logits(merged_by_the_reader(fp8_folder, tmp_path), IDS), expected)
    ours.save_pretrained(tmp_path / "again")
    assert_close(logits(PeftModel.from_pretrained(load(fp8_folder), tmp_path / "again"), IDS), expected)


@pytest.mark.filterwarnings("error:.*adapter keys")
@pytest.mark.parametrize("settings", OURS.values(), ids=OURS)
def test_our_adapters_load_in_stock_and_again(model, stock, fp8_folder, tmp_path, settings):
    ours = adapted(model, **copy.deepcopy(settings))
    update_router_bias(ours, {1: torch.arange(8)}, speed=0.2)
    ours.save_pretrained(tmp_path)
    expected = logits(ours, IDS)
    assert_close(logits(PeftModel.from_pretrained(load(fp8_folder), tmp_path), IDS), expected, 1e-6)
    assert_close(logits(PeftModel.from_pretrained(copy.deepcopy(stock), tmp_path), IDS), expected)
    assert_close(logits(merged_by_the_reader(fp8_folder, tmp_path), IDS), expected)


def test_transformers_own_load_adapter_reads_fused_experts(model, stock, tmp_path):
    theirs = adapted(copy.deepcopy(stock), target_modules=PROJECTIONS)
    theirs.save_pretrained(tmp_path)
    model.load_adapter(str(tmp_path), "tuned")
    assert_close(logits(model, IDS), logits(theirs, IDS))


@pytest.mark.parametrize(
    "stray", ["layers.1.mlp.experts.8.up_proj", "layers.7.self_attn.o_proj", "layers.1.mlp.experts"]
)
def test_a_tensor_without_a_place_is_refused(model, fp8_folder, tmp_path, stray):
    adapted(model, target_modules=["o_proj"]).save_pretrained(tmp_path)
    pair = {f"base_model.model.model.{stray}.lora_{factor}.weight": torch.ones(8, 8) for factor in "AB"}
    save_file(load_file(tmp_path / WEIGHTS) | pair, tmp_path / WEIGHTS)
    for read in (
        lambda: PeftModel.from_pretrained(load(fp8_folder), tmp_path),
        lambda: load(fp8_folder).load_adapter(str(tmp_path)),
        lambda: read_adapter(tmp_path, model.config.architecture),
    ):
        with pytest.raises(CheckpointError, match=stray):
            read()


@pytest.mark.parametrize("change", [{"peft_type": "IA3"}, {"init_lora_weights": "pissa"}, {"use_bdlora": {"n": 2}}])
def test_the_reader_refuses_what_is_no_plain_update(model, tmp_path, change):
    adapted(model, target_modules=["o_proj"]).save_pretrained(tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UnsupportedError, match=next(iter(change))):
        read_adapter(tmp_path, model.config.architecture)


def test_saving_one_of_several_adapters_skips_pefts_quadratic_filter(model):
    ours = adapted(adapted(model), "other", target_modules=["up_proj"])
    linear_filter = save_and_load._filter_state_dict_for_adapter_name
    everything = ours.state_dict()
    assert_same_bits(linear_filter(everything, ["other"], ours), linear_filter.__wrapped__(everything, ["other"], ours))
    assert len(get_peft_model_state_dict(ours, adapter_name="other")) == 2 * (1 + 2 * 9)


def test_stock_keeps_pefts_own_behaviour(stock):
    theirs = adapted(copy.deepcopy(stock), target_modules="all-linear")
    assert {"layers.1.mlp.gate", "layers.1.mlp.experts"} <= set(adapted_modules(theirs))
    with pytest.raises(ValueError, match="target_modules"):
        adapted(copy.deepcopy(stock))
    assert LoraConfig()._custom_modules is None


@pytest.mark.parametrize("first", ["", "import peft"], ids=["ours-first", "peft-first"])
def test_either_may_be_imported_first(fp8_folder, first):
    program = f"""
{first}
import sys, modeling_deepseek_v3
assert ("peft" in sys.modules) == {bool(first)}
from peft import LoraConfig, get_peft_model
model = modeling_deepseek_v3.DeepseekV3ForCausalLM.from_pretrained(sys.argv[1])
print(type(get_peft_model(model, LoraConfig()).model.model.layers[1].mlp.experts[0].up_proj).__name__)
"""
    result = subprocess.run([sys.executable, "-c", program, fp8_folder], capture_output=True, text=True)
    assert result.stdout == "LoraLinear\n", result.stderr
