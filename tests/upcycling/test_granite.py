"""Granite keeps its function, its multipliers and its trained routing."""

import json

import pytest
import torch
from modeling_deepseek_v3.conversion import upcycle, verify
from modeling_deepseek_v3.conversion.encoding import TARGETS
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from modeling_deepseek_v3 import CheckpointError, ConfigError, UnsupportedError
from tests.support import assert_close, assert_same_bits, edit_config, read_tensors, relative_error
from tests.upcycling.sources import IDS, LLAMA, LONGER, logits, write_source

# No multiplier is a power of two, so BF16 would round any product. The epsilon is large enough to move the logits.
DENSE = {
    "model_type": "granite",
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.11,
    "logits_scaling": 6.0,
    "rms_norm_eps": 1e-2,
}
MOE = DENSE | {"model_type": "granitemoe", "intermediate_size": 64, "num_local_experts": 6, "num_experts_per_tok": 3}
TOLERANCE = 2e-6


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("granite"), **MOE)


@pytest.fixture(scope="module")
def result(source, tmp_path_factory):
    return upcycle(source, tmp_path_factory.mktemp("upcycled"), to="bf16")


@pytest.mark.parametrize(
    "fields",
    [
        MOE,
        MOE | {"num_experts_per_tok": 1, "tie_word_embeddings": True},
        MOE | {"num_experts_per_tok": 6, "num_key_value_heads": 1, "head_dim": 24},
        MOE | {"rope_parameters": {"rope_type": "yarn"} | LONGER},
        DENSE,
    ],
    ids=["moe", "one expert a token, tied", "all experts, own head_dim", "yarn", "dense"],
)
def test_bf16_result_matches_its_source_in_fp32(tmp_path, fields):
    source = write_source(tmp_path / "source", **fields)
    assert_close(logits(upcycle(source, tmp_path / "out", to="bf16")), logits(source), TOLERANCE)


def test_both_namings_of_the_experts_give_the_same_tensors(source, result, tmp_path):
    renamed = write_source(tmp_path / "source", published_names=False, **MOE)
    assert "model.layers.0.block_sparse_moe.input_linear.weight" in read_tensors(source)
    assert "model.layers.0.block_sparse_moe.experts.gate_up_proj" in read_tensors(renamed)
    out = upcycle(renamed, tmp_path / "out", to="bf16")
    assert_same_bits(read_tensors(out), read_tensors(result))


def test_routers_score_the_experts_as_the_source_does(source, result):
    ours, granite = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(IDS, output_router_logits=True).router_logits
        for folder in (result, source)
    )
    assert_close(torch.stack(ours), torch.stack(granite), TOLERANCE)


def test_decoding_matches_the_source(source, result):
    ours, granite = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).generate(
            IDS[:, :5], max_new_tokens=6, output_logits=True, return_dict_in_generate=True
        )
        for folder in (result, source)
    )
    assert_close(torch.stack(ours.logits), torch.stack(granite.logits), TOLERANCE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_costs_no_more_than_it_does_the_source(tmp_path, dtype):
    # With every expert chosen, no near tie in a router decides the error.
    source = write_source(tmp_path / "source", **MOE | {"num_experts_per_tok": 6})
    exact, out = logits(source), upcycle(source, tmp_path / "out", to="bf16")
    assert relative_error(logits(out, dtype), exact) < 2 * relative_error(logits(source, dtype), exact)


@pytest.mark.parametrize("to", TARGETS)
def test_every_target_is_written_as_it_is_named(source, tmp_path, to):
    format, dtype = TARGETS[to].scheme.format_of("model.layers.0.mlp.experts.5.up_proj"), TARGETS[to].dtype
    tensors, codes = read_tensors(upcycle(source, tmp_path, to=to)), format.parts((64, 96), dtype)[0]
    assert tensors[f"model.layers.0.mlp.experts.5.up_proj.{codes.key}"].dtype == getattr(torch, codes.dtype)
    assert tensors["model.embed_tokens.weight"].dtype == getattr(torch, dtype)
    assert verify(tmp_path).ok
    exact = logits(source)
    assert (logits(tmp_path) - exact).norm() < {"fp8": 0.05, "int4": 0.1}.get(to, 1e-5) * exact.norm()


@pytest.mark.parametrize("fields", [MOE, DENSE], ids=["moe", "dense"])
@pytest.mark.parametrize(("option", "value"), [("experts", 8), ("dense_layers", 1), ("dense_layers", 0)])
def test_options_for_llama_are_refused_even_at_their_defaults(tmp_path, fields, option, value):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | fields))
    with pytest.raises(ConfigError, match=f"^{option} is {value}, but a {fields['model_type']} source"):
        upcycle(tmp_path, tmp_path / "out", **{option: value})


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("model_type", "granitemoeshared"),
        ("model_type", "granitemoehybrid"),
        ("attention_bias", True),
        ("embedding_multiplier", 0.0),
        ("residual_multiplier", None),
        ("attention_multiplier", -1.0),
        ("logits_scaling", float("inf")),
    ],
)
def test_what_cannot_be_rewritten_exactly_is_refused_by_name(tmp_path, field, value):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | MOE | {field: value}))
    with pytest.raises(UnsupportedError, match=f"^{field} is"):
        upcycle(tmp_path, tmp_path / "out")


def test_more_experts_than_the_config_states_are_refused(tmp_path):
    edit_config(write_source(tmp_path, **MOE), num_local_experts=4)
    with pytest.raises(CheckpointError, match=r"router\.layer\.weight has shape \[6, 96\]"):
        upcycle(tmp_path, tmp_path / "out")


def test_a_tensor_stored_under_both_its_names_is_refused(tmp_path):
    tensors = {name: tensor.clone() for name, tensor in read_tensors(write_source(tmp_path, **MOE)).items()}
    second = {"model.layers.0.block_sparse_moe.router.weight": torch.ones(6, 96)}
    save_file(tensors | second, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"router\.layer\.weight has no place"):
        upcycle(tmp_path, tmp_path / "out")
