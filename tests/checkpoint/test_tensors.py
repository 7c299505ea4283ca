"""The description of a checkpoint, against the model and against DeepSeek-R1's published tensors."""

import math
import re
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from modeling_deepseek_v3 import DeepseekV3Config
from modeling_deepseek_v3.architecture import Architecture
from modeling_deepseek_v3.checkpoint.tensors import expected_tensors, is_projection, owner_of
from modeling_deepseek_v3.formats import BlockFp8
from tests.support import TINY

ALL, DENSE, MOE, EXPERTS = 62, 3, 59, 59 * 256  # the MTP layer is an MoE layer too
# Name, with N for a number: how many there are, and the shape.
R1_BF16 = {
    "model.embed_tokens": (1, (129280, 7168)),
    "model.norm": (1, (7168,)),
    "lm_head": (1, (129280, 7168)),
    "input_layernorm": (ALL, (7168,)),
    "post_attention_layernorm": (ALL, (7168,)),
    "self_attn.q_a_layernorm": (ALL, (1536,)),
    "self_attn.kv_a_layernorm": (ALL, (512,)),
    "mlp.gate": (MOE, (256, 7168)),
    "embed_tokens": (1, (129280, 7168)),
    "enorm": (1, (7168,)),
    "hnorm": (1, (7168,)),
    "eh_proj": (1, (7168, 14336)),
    "shared_head.norm": (1, (7168,)),
    "shared_head.head": (1, (129280, 7168)),
}
# The same, and the shape of the scales.
R1_FP8 = {
    "self_attn.q_a_proj": (ALL, (1536, 7168), (12, 56)),
    "self_attn.q_b_proj": (ALL, (24576, 1536), (192, 12)),
    "self_attn.kv_a_proj_with_mqa": (ALL, (576, 7168), (5, 56)),
    "self_attn.kv_b_proj": (ALL, (32768, 512), (256, 4)),
    "self_attn.o_proj": (ALL, (7168, 16384), (56, 128)),
    "mlp.gate_proj": (DENSE, (18432, 7168), (144, 56)),
    "mlp.up_proj": (DENSE, (18432, 7168), (144, 56)),
    "mlp.down_proj": (DENSE, (7168, 18432), (56, 144)),
    "mlp.shared_experts.gate_proj": (MOE, (2048, 7168), (16, 56)),
    "mlp.shared_experts.up_proj": (MOE, (2048, 7168), (16, 56)),
    "mlp.shared_experts.down_proj": (MOE, (7168, 2048), (56, 16)),
    "mlp.experts.N.gate_proj": (EXPERTS, (2048, 7168), (16, 56)),
    "mlp.experts.N.up_proj": (EXPERTS, (2048, 7168), (16, 56)),
    "mlp.experts.N.down_proj": (EXPERTS, (7168, 2048), (56, 16)),
}


def test_the_671b_shape_has_the_tensors_of_deepseek_r1():
    expected = {(f"{name}.weight", shape, "bfloat16"): count for name, (count, shape) in R1_BF16.items()}
    expected["mlp.gate.e_score_correction_bias", (256,), "float32"] = MOE
    for name, (count, shape, grid) in R1_FP8.items():
        expected[f"{name}.weight", shape, "float8_e4m3fn"] = count
        expected[f"{name}.weight_scale_inv", grid, "float32"] = count

    specs = list(expected_tensors(Architecture(), lambda _: BlockFp8()))
    kinds = (re.sub(r"\d+", "N", spec.name).removeprefix("model.layers.N.") for spec in specs)
    assert Counter((kind, spec.shape, spec.dtype) for kind, spec in zip(kinds, specs, strict=True)) == expected
    assert len({spec.name for spec in specs}) == 91_991
    assert sum(math.prod(spec.shape) for spec in specs) == 684_531_386_000


def assert_model_is_as_described(**fields):
    config = DeepseekV3Config(**fields | {"num_nextn_predict_layers": 0})
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    specs = list(expected_tensors(config.architecture, config.scheme.format_of))
    built = {name: (tensor.shape, str(tensor.dtype)) for name, tensor in model.state_dict().items()}
    assert built == {spec.name: (spec.shape, f"torch.{spec.dtype}") for spec in specs}


def test_the_model_has_the_described_tensors_at_the_671b_widths():
    assert_model_is_as_described(num_hidden_layers=4, quantization_config=BlockFp8().to_entry())


@given(
    st.fixed_dictionaries(
        {
            "q_lora_rank": st.sampled_from([None, 0, 40]),
            "n_shared_experts": st.sampled_from([None, 0, 2]),
            "first_k_dense_replace": st.integers(0, 4),
            "moe_layer_freq": st.integers(1, 3),
            "attention_bias": st.booleans(),
            "topk_method": st.sampled_from(["noaux_tc", "greedy"]),
            "quantization_config": st.sampled_from([None, BlockFp8((48, 100)).to_entry()]),
        }
    )
)
def test_the_model_has_the_described_tensors_for_any_config(fields):
    assert_model_is_as_described(**TINY | fields)


@pytest.mark.parametrize("q_lora_rank", [0, 40])
def test_a_name_tells_whether_a_tensor_is_a_projection(q_lora_rank):
    architecture = Architecture.from_dict(TINY | {"q_lora_rank": q_lora_rank, "attention_bias": True})
    for spec in expected_tensors(architecture, lambda _: BlockFp8()):
        assert (is_projection(owner_of(spec.name)) and spec.name.endswith(".weight")) == (spec.kind == "projection"), (
            spec.name
        )
