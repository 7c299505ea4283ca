"""What peft copies, trains whole or merges, on a base whose weights are packed."""

import pytest
import torch
from peft import IA3Config, LNTuningConfig, LoraConfig, PeftModel, TrainableTokensConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from modeling_deepseek_v3 import UnsupportedError
from tests.support import assert_close, assert_same_bits, read_tensors, relative_error, token_ids
from tests.training.adapting import gradients, logits, on_plain_modules

IDS = token_ids(2, 12)
WEIGHTS = "adapter_model.safetensors"
CONFIGS = {
    "projection": lambda: LoraConfig(target_modules=["q_b_proj"], modules_to_save=["o_proj"]),
    "block": lambda: LoraConfig(target_modules=["q_b_proj"], modules_to_save=["shared_experts", "lm_head"]),
    "expert": lambda: LoraConfig(target_modules=["q_b_proj"], modules_to_save=["experts.2.up_proj", "kv_b_proj"]),
    "ia3": lambda: IA3Config(target_modules=["o_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "ia3-copy": lambda: IA3Config(target_modules=["q_b_proj"], feedforward_modules=[], modules_to_save=["o_proj"]),
    "ln-tuning": lambda: LNTuningConfig(target_modules=["o_proj", "input_layernorm"]),
}
each_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def tuned(model, config):
    torch.manual_seed(0)
    model = get_peft_model(model, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * (parameter.abs().mean() + 0.1) * torch.randn(parameter.shape)
    return model


def trained_dtypes(model):
    return {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}


@each_config
def test_gradients_equal_those_on_plain_weights(model, config):
    oracle, ours = get_peft_model(on_plain_modules(model), config()), tuned(model, config())
    trained = {name: parameter for name, parameter in ours.named_parameters() if parameter.requires_grad}
    assert not oracle.load_state_dict(trained, strict=False).unexpected_keys
    actual, expected = gradients(ours, IDS), gradients(oracle, IDS)
    assert actual.keys() == expected.keys()
    for name, gradient in expected.items():
        assert_close(actual[name], gradient)


@each_config
def test_it_saves_loads_and_merges(model, fp8_folder, tmp_path, config):
    base, ours = logits(model, IDS), tuned(model, config())
    expected = logits(ours, IDS)
    assert relative_error(base, expected) > 0.01
    with ours.disable_adapter():
        assert_close(logits(ours, IDS), base, 1e-5)
    ours.save_pretrained(tmp_path / "adapter")
    for settings in ({}, {"low_cpu_mem_usage": True}):
        again = PeftModel.from_pretrained(load(fp8_folder), tmp_path / "adapter", **settings)
        assert_close(logits(again, IDS), expected, 1e-6)
    assert_close(logits(load(tmp_path / "adapter"), IDS), expected, 1e-6)  # by Transformers' own `load_adapter`

    merged = ours.merge_and_unload()
    assert_close(logits(merged, IDS), expected)
    merged.save_pretrained(tmp_path / "merged")
    assert_close(logits(load(tmp_path / "merged"), IDS), expected)


@each_config
def test_no_way_to_add_or_switch_an_adapter_makes_codes_trainable(model, fp8_folder, config):
    wrapped, direct = get_peft_model(model, config()), load(fp8_folder)
    direct.add_adapter(config())
    for step in (
        lambda: wrapped.add_adapter("other", config()),
        lambda: wrapped.set_adapter("other"),
        lambda: (wrapped.base_model.disable_adapter_layers(), wrapped.base_model.enable_adapter_layers()),
        lambda: wrapped.set_requires_grad("default"),
        lambda: (wrapped.merge_adapter(), wrapped.unmerge_adapter()),
        lambda: direct.add_adapter(config(), "other"),
        lambda: (direct.disable_adapters(), direct.enable_adapters(), direct.set_adapter("default")),
    ):
        step()
        assert trained_dtypes(wrapped) == trained_dtypes(direct) == {torch.float32}


def test_unmerging_ia3_restores_the_codes(model):
    ours = tuned(model, CONFIGS["ia3"]())
    before = {name: tensor.clone() for name, tensor in ours.state_dict().items()}
    ours.merge_adapter()
    ours.unmerge_adapter()
    assert_same_bits(ours.state_dict(), before)


@pytest.mark.parametrize("kind", ["projection", "block", "ln-tuning"])
def test_an_adapter_may_hold_its_copies_packed(model, fp8_folder, tmp_path, kind):
    """As stock saves them. These have twice the base's scales, to show whose are read."""
    ours, base = get_peft_model(model, CONFIGS[kind]()), read_tensors(fp8_folder)
    ours.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / WEIGHTS)
    for name in list(tensors):
        own = name.removeprefix("base_model.model.").replace(".ln_tuning_layers", "")
        if f"{own}_scale_inv" in base:
            tensors |= {name: base[own], f"{name}_scale_inv": 2 * base[f"{own}_scale_inv"]}
    save_file(tensors, tmp_path / WEIGHTS)
    for name, parameter in ours.named_parameters():
        if parameter.requires_grad and "lora_" not in name and "_proj" in name:
            parameter.data *= 2
    for again in (PeftModel.from_pretrained(load(fp8_folder), tmp_path), load(tmp_path)):
        assert_close(logits(again, IDS), logits(ours, IDS), 1e-6)


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(target_modules=[], target_parameters=["o_proj.weight"]),
        LoraConfig(target_modules=["q_b_proj"], trainable_token_indices={"o_proj": [1]}),
        TrainableTokensConfig(target_modules=["o_proj"], token_indices=[1]),
        TrainableTokensConfig(target_modules=".*o_proj", token_indices=[1]),
    ],
    ids=["parameter", "rows", "tokens", "tokens-by-regex"],
)
def test_settings_that_would_read_codes_as_values_are_refused(model, config):
    with pytest.raises(UnsupportedError, match="o_proj is quantized"):
        get_peft_model(model, config)
