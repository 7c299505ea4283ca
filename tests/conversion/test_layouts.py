"""The fused layout of Transformers 5, and that of DeepSeek's inference code."""

import json

import pytest
import torch
from modeling_deepseek_v3.conversion import convert, verify
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from modeling_deepseek_v3 import CheckpointError, UnsupportedError
from tests.conversion.helpers import config_of
from tests.support import TINY, assert_close, assert_same_bits, read_tensors, token_ids, write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:DeepSeek's model.py")

# Two ranks can share these in whole FP8 blocks. The widths that stay whole still end in a partial one.
SPLITTABLE = {"vocab_size": 212, "intermediate_size": 512, "moe_intermediate_size": 256}
SPLITTABLE |= {"qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64}


@pytest.fixture(scope="module")
def splittable(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("splittable"), **SPLITTABLE)


@pytest.fixture
def two_ranks(splittable, tmp_path):
    return convert(splittable, tmp_path / "two", model_parallel=2)


def edit_file(path, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path)


def test_what_stock_saves_fused_is_split(stock, model, tmp_path):
    stock.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in read_tensors(tmp_path / "fused")
    stock.save_pretrained(tmp_path / "published")
    out = convert(tmp_path / "fused", tmp_path / "out")
    assert_same_bits(read_tensors(out), read_tensors(tmp_path / "published"))
    assert config_of(out)["rope_scaling"] == TINY["rope_scaling"] and "rope_parameters" not in config_of(out)
    with torch.no_grad():
        assert_close(AutoModelForCausalLM.from_pretrained(out)(token_ids(1, 8)).logits, model(token_ids(1, 8)).logits)


def fuse(tensors):
    for layer in (1, 2, 3):
        for suffix in ("", "_scale_inv"):
            path = f"model.layers.{layer}.mlp.experts"
            gate, up, down = (
                torch.stack([tensors.pop(f"{path}.{expert}.{name}_proj.weight{suffix}") for expert in range(8)])
                for name in ("gate", "up", "down")
            )
            tensors[f"{path}.gate_up_proj{suffix}"] = torch.cat([gate, up], 1)
            tensors[f"{path}.down_proj{suffix}"] = down


def test_fused_fp8_is_split_with_its_scales(splittable, tmp_path):
    fused = write_checkpoint(tmp_path / "fused", edit=fuse, **SPLITTABLE)
    assert_same_bits(read_tensors(convert(fused, tmp_path / "out")), read_tensors(splittable))


def test_fused_fp8_whose_gate_ends_inside_a_block_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="gate_up_proj cannot be split"):
        convert(write_checkpoint(tmp_path / "fused", edit=fuse), tmp_path / "out")


def test_each_rank_holds_what_deepseeks_code_loads(splittable, two_ranks):
    whole, second = read_tensors(splittable), load_file(two_ranks / "model1-mp2.safetensors")
    attention, mlp = "model.layers.1.self_attn", "model.layers.1.mlp"
    expected = {
        "embed.weight": whole["model.embed_tokens.weight"][106:],
        "head.weight": whole["lm_head.weight"][106:],
        "norm.weight": whole["model.norm.weight"],
        "layers.0.ffn.w1.weight": whole["model.layers.0.mlp.gate_proj.weight"][256:],
        "layers.0.ffn.w2.scale": whole["model.layers.0.mlp.down_proj.weight_scale_inv"][:, 2:],
        "layers.1.attn_norm.weight": whole["model.layers.1.input_layernorm.weight"],
        "layers.1.ffn_norm.weight": whole["model.layers.1.post_attention_layernorm.weight"],
        "layers.1.attn.wq_a.weight": whole[f"{attention}.q_a_proj.weight"],
        "layers.1.attn.q_norm.weight": whole[f"{attention}.q_a_layernorm.weight"],
        "layers.1.attn.wq_b.weight": whole[f"{attention}.q_b_proj.weight"][256:],
        "layers.1.attn.wkv_a.scale": whole[f"{attention}.kv_a_proj_with_mqa.weight_scale_inv"],
        "layers.1.attn.kv_norm.weight": whole[f"{attention}.kv_a_layernorm.weight"],
        "layers.1.attn.wkv_b.scale": whole[f"{attention}.kv_b_proj.weight_scale_inv"][2:],
        "layers.1.attn.wo.weight": whole[f"{attention}.o_proj.weight"][:, 128:],
        "layers.1.ffn.gate.weight": whole[f"{mlp}.gate.weight"],
        "layers.1.ffn.gate.bias": whole[f"{mlp}.gate.e_score_correction_bias"],
        "layers.1.ffn.shared_experts.w3.weight": whole[f"{mlp}.shared_experts.up_proj.weight"][128:],
        "layers.1.ffn.experts.4.w2.weight": whole[f"{mlp}.experts.4.down_proj.weight"],
    }
    assert_same_bits({name: second[name] for name in expected}, expected)
    assert {name.split(".")[4] for name in second if ".experts." in name} == set("4567")
    assert not any(name.startswith("layers.3.") for name in second)  # its loader refuses MTP
    assert config_of(two_ranks) == {
        "vocab_size": 212, "dim": 160, "inter_dim": 512, "moe_inter_dim": 256, "n_layers": 3, "n_dense_layers": 1,
        "n_heads": 4, "n_routed_experts": 8, "n_shared_experts": 1, "n_activated_experts": 2, "dtype": "fp8",
        "n_expert_groups": 4, "n_limited_groups": 2, "score_func": "sigmoid", "route_scale": 2.5,
        "q_lora_rank": 96, "kv_lora_rank": 144, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64,
        "rope_theta": 10000, "rope_factor": 4, "original_seq_len": 128, "mscale": 1.0,
    }  # fmt: skip


def test_a_round_trip_through_several_sizes_is_exact(splittable, two_ranks, tmp_path):
    back = convert(convert(two_ranks, tmp_path / "one", model_parallel=1), tmp_path / "back")
    assert_same_bits(read_tensors(back), read_tensors(splittable))
    assert config_of(back) == config_of(splittable)


@pytest.mark.parametrize(("first", "second"), [("bf16", "fp8"), ("fp8", "bf16")])
def test_splitting_and_changing_precision_commute(splittable, tmp_path, first, second):
    """Four ranks cut through the blocks of the FP8 source."""
    source = convert(splittable, tmp_path / "source", to=first)
    split = convert(source, tmp_path / "split", to=second, model_parallel=4 if second == "bf16" else 2)
    expected = read_tensors(convert(source, tmp_path / "direct", to=second))
    assert_same_bits(read_tensors(convert(split, tmp_path / "back")), expected)


V2 = {"scoring_func": "softmax", "topk_method": "group_limited_greedy", "norm_topk_prob": False, "q_lora_rank": None}


@pytest.mark.parametrize("fields", [{}, V2 | {"rope_scaling": None}, V2 | {"topk_method": "greedy"}])
def test_the_output_of_deepseeks_script_is_read_with_its_config(tmp_path, fields):
    """That script writes neither a config nor MTP."""
    source = write_checkpoint(tmp_path / "source", **SPLITTABLE | fields)
    ranks = convert(source, tmp_path / "ranks", model_parallel=2, drop_mtp=True)
    config = (ranks / "config.json").rename(tmp_path / "config_tiny.json")
    (ranks / "config.transformers.json").unlink()
    with pytest.raises(CheckpointError, match="--config"):
        convert(ranks, tmp_path / "out")
    out = convert(ranks, tmp_path / "out", config=config)
    assert config_of(out)["model_type"] == ("deepseek_v2" if fields else "deepseek_v3")
    (out / "config.json").write_text(json.dumps(config_of(out) | {"model_type": "deepseek_v3"}))
    with torch.no_grad():
        ours, theirs = (AutoModelForCausalLM.from_pretrained(path)(token_ids(1, 12)).logits for path in (out, source))
    assert torch.equal(ours, theirs)


def test_an_edit_of_the_inference_config_is_honoured(splittable, two_ranks, tmp_path):
    (two_ranks / "config.json").write_text(json.dumps(config_of(two_ranks) | {"route_scale": 3.0, "max_batch_size": 1}))
    assert config_of(convert(two_ranks, tmp_path / "out")) == config_of(splittable) | {"routed_scaling_factor": 3.0}


@pytest.mark.parametrize(
    ("fields", "ranks", "message"),
    [
        ({}, 3, r"does not divide n_routed_experts \(8\)"),
        ({}, 8, r"does not divide num_attention_heads \(4\)"),
        ({}, 2, r"embed_tokens.weight, of shape \[211, 160\], has no 2 equal parts"),
        ({"vocab_size": 212}, 2, "q_b_proj.weight.* whole 128-wide blocks"),
        ({"moe_layer_freq": 2}, 1, "moe_layer_freq is 2"),
        ({"norm_topk_prob": False}, 1, "norm_topk_prob is False"),
        ({"rope_scaling": TINY["rope_scaling"] | {"mscale": 0.5}}, 1, "mscale_all_dim is 1.0"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, 1, "rope_scaling is 'linear'"),
    ],
)
def test_what_deepseeks_code_cannot_run_is_refused(tmp_path, fields, ranks, message):
    with pytest.raises(UnsupportedError, match=message):
        convert(write_checkpoint(tmp_path / "source", **fields), tmp_path / "out", model_parallel=ranks)
    assert not (tmp_path / "out").exists()


def test_constants_of_deepseeks_code_that_differ_are_named(tmp_path):
    source = write_checkpoint(tmp_path / "source", rms_norm_eps=1e-5)
    with pytest.warns(UserWarning, match="only if dim is 7168"), pytest.warns(UserWarning, match="to 1e-05"):
        convert(source, tmp_path / "out", model_parallel=1)


def test_an_absent_rank_is_named(two_ranks, tmp_path):
    (two_ranks / "model0-mp2.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"model0-mp2\.safetensors is missing"):
        convert(two_ranks, tmp_path / "out")


def test_ranks_of_different_checkpoints_are_noticed(two_ranks):
    edit_file(two_ranks / "model1-mp2.safetensors", lambda tensors: tensors["norm.weight"].add_(1))
    assert [problem[:2] for problem in verify(two_ranks).problems] == [("differs", "model.norm.weight")]
