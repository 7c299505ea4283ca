"""An upcycled model computes its source's function."""

import json

import pytest
import torch
from modeling_deepseek_v3.conversion import upcycle
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from modeling_deepseek_v3 import CheckpointError, ConfigError, UnsupportedError
from tests.support import assert_close, read_tensors, relative_error, stock_model
from tests.upcycling.sources import IDS, LLAMA, LONGER, logits, write_source


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"num_key_value_heads": 6, "tie_word_embeddings": True},
        {"num_key_value_heads": 1, "head_dim": 24, "intermediate_size": 100, "hidden_act": "gelu"},
        {"model_type": "mistral", "sliding_window": None},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 5e4, "factor": 4.0}},
        {"rope_parameters": {"rope_type": "yarn"} | LONGER},
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | LONGER},
    ],
    ids=str,
)
def test_bf16_result_matches_its_source_in_fp32(tmp_path, fields):
    source = write_source(tmp_path / "source", **fields)
    assert_close(logits(upcycle(source, tmp_path / "out", to="bf16")), logits(source), 2e-5)


def test_stock_runs_the_result(source, tmp_path):
    assert_close(stock_model(upcycle(source, tmp_path, to="bf16"))(IDS).logits, logits(source), 2e-5)


def test_decoding_matches_the_source(source, tmp_path):
    ours, llama = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).generate(
            IDS[:, :5], max_new_tokens=6, output_logits=True, return_dict_in_generate=True
        )
        for folder in (upcycle(source, tmp_path, to="bf16"), source)
    )
    assert_close(torch.stack(ours.logits), torch.stack(llama.logits))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_costs_no_more_than_it_does_the_source(source, tmp_path, dtype):
    exact, out = logits(source), upcycle(source, tmp_path, to="bf16")
    assert relative_error(logits(out, dtype), exact) < 2 * relative_error(logits(source, dtype), exact)


def test_fp8_result_costs_no_more_than_rounding_the_source(source, tmp_path):
    rounded = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for name, weight in rounded.named_parameters():
        if "_proj" in name:
            scale = weight.data.abs().max() / 448
            weight.data = (weight.data / scale).to(torch.float8_e4m3fn).float() * scale
    exact, out = logits(source), upcycle(source, tmp_path)
    assert read_tensors(out)["model.layers.1.mlp.experts.7.up_proj.weight"].dtype == torch.float8_e4m3fn
    assert (logits(out) - exact).norm() < 1.3 * (rounded(IDS).logits - exact).norm()


@pytest.mark.parametrize(("experts", "dense_layers"), [(2, 0), (5, 2), (4, 3)])
def test_experts_and_dense_layers_are_as_chosen(source, tmp_path, experts, dense_layers):
    upcycle(source, tmp_path, to="bf16", experts=experts, dense_layers=dense_layers)
    layers = AutoModelForCausalLM.from_pretrained(tmp_path).model.layers
    counts = [len(getattr(layer.mlp, "experts", ())) for layer in layers]
    assert counts == [0] * dense_layers + [experts] * (3 - dense_layers)
    assert_close(logits(tmp_path), logits(source), 2e-5)


def test_tokens_spread_over_experts_whose_weights_differ(source, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(upcycle(source, tmp_path))
    first, second, *_ = model.model.layers[1].mlp.experts
    assert not torch.equal(first.up_proj.weight.float(), second.up_proj.weight.float())
    assert len(model(IDS, output_router_logits=True).router_logits[0].topk(2).indices.unique()) == 8


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "qwen2"}, "qwen2"),
        ({"model_type": "deepseek_v3"}, "deepseek_v3"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"model_type": "mistral", "sliding_window": 16}, "sliding_window"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"is_causal": False}, "is_causal"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
    ],
)
def test_what_cannot_be_rewritten_exactly_is_refused_by_name(tmp_path, fields, named):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | fields))
    with pytest.raises(UnsupportedError, match=named):
        upcycle(tmp_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("option", [{"experts": 1}, {"dense_layers": 4}, {"dense_layers": -1}, {"to": "int3"}])
def test_bad_options_are_refused_by_name(source, tmp_path, option):
    with pytest.raises(ConfigError, match=f"^{next(iter(option))} is"):
        upcycle(source, tmp_path, **option)


def test_a_tensor_that_the_result_has_no_place_for_is_refused(tmp_path):
    extra = "model.layers.0.self_attn.q_norm.weight"
    tensors = {name: tensor.clone() for name, tensor in read_tensors(write_source(tmp_path)).items()}
    save_file(tensors | {extra: torch.ones(16)}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=extra):
        upcycle(tmp_path, tmp_path / "out")


def test_a_stored_head_that_differs_is_kept_though_the_config_ties_it(tmp_path):
    source = write_source(tmp_path / "source")
    (source / "config.json").write_text(json.dumps(LLAMA | {"tie_word_embeddings": True}))
    assert_close(logits(upcycle(source, tmp_path / "out", to="bf16")), logits(source), 2e-5)
