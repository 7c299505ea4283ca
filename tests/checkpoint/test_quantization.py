"""`quantization_config`, in the checkpoint and as an argument."""

import json

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config

from modeling_deepseek_v3 import CheckpointError, ConfigError, UnsupportedError
from modeling_deepseek_v3.architecture import Architecture
from modeling_deepseek_v3.checkpoint.tensors import expected_tensors
from modeling_deepseek_v3.formats import BlockFp8
from tests.support import (
    TINY,
    assert_close,
    assert_same_bits,
    dequantized,
    read_tensors,
    stock_model,
    token_ids,
    write_checkpoint,
)

load = AutoModelForCausalLM.from_pretrained
IDS = token_ids(2, 7)


def saved_quantization(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def four_bit():
    return {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "dtype": torch.float32}


@pytest.mark.parametrize(
    ("options", "fp8"),
    [({}, BlockFp8()), ({"weight_block_size": (64, 32), "scale_fmt": "ue8m0"}, BlockFp8((64, 32), True))],
)
def test_bf16_is_quantized_while_loading_as_deepseek_would_store_it(bf16_folder, tmp_path, options, fp8):
    model = load(bf16_folder, quantization_config=FineGrainedFP8Config(**options))
    model.save_pretrained(tmp_path)
    saved, source = read_tensors(tmp_path), read_tensors(bf16_folder)
    assert {name: str(tensor.dtype) for name, tensor in saved.items()} == {
        spec.name: f"torch.{spec.dtype}" for spec in expected_tensors(Architecture.from_dict(TINY), lambda _: fp8)
    }
    assert saved_quantization(tmp_path) == fp8.to_entry()
    for name, values in dequantized(saved, fp8.block).items():
        assert_close(values, source[name], 2**-4)  # half a step of three mantissa bits
    assert_close(model.float()(IDS).logits, stock_model(tmp_path)(IDS).logits)


def test_modules_to_not_convert_stay_plain_and_are_declared(bf16_folder, tmp_path):
    quantization = FineGrainedFP8Config(modules_to_not_convert=["kv_b_proj"])
    load(bf16_folder, quantization_config=quantization).save_pretrained(tmp_path)
    projections = {name: tensor for name, tensor in read_tensors(tmp_path).items() if "self_attn" in name}
    plain = [name.removesuffix(".weight") for name, t in projections.items() if t.ndim == 2 and t.itemsize == 2]
    assert plain == [f"model.layers.{layer}.self_attn.kv_b_proj" for layer in range(4)]
    assert saved_quantization(tmp_path)["modules_to_not_convert"] == ["lm_head", *plain]


def test_an_fp8_checkpoint_is_not_quantized_twice(fp8_folder, tmp_path):
    load(fp8_folder, quantization_config=FineGrainedFP8Config(weight_block_size=(64, 64))).save_pretrained(tmp_path)
    assert_same_bits(read_tensors(tmp_path), read_tensors(fp8_folder))
    assert saved_quantization(tmp_path) == saved_quantization(fp8_folder)


@pytest.mark.parametrize("awake", [True, False])
def test_dequantize_gives_a_plain_model_with_its_mtp_layer(tmp_path, awake):
    source = write_checkpoint(tmp_path / "source", quantization_config=BlockFp8((32, 64)).to_entry())
    model = load(source, quantization_config=FineGrainedFP8Config(dequantize=True))
    if awake:
        model.load_mtp()
    model.save_pretrained(tmp_path / "out")
    exact = dequantized(read_tensors(source), (32, 64))
    expected = {name: tensor if name.endswith("_bias") else tensor.bfloat16() for name, tensor in exact.items()}
    assert_same_bits(read_tensors(tmp_path / "out"), expected)
    assert saved_quantization(tmp_path / "out") is None


@pytest.mark.parametrize(
    "options", [{"activation_scheme": "static"}, {"weight_block_size": None}, {"modules_to_convert": ["lm_head"]}]
)
def test_fp8_options_that_we_cannot_honour_are_refused(bf16_folder, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        load(bf16_folder, quantization_config=FineGrainedFP8Config(**options))


def test_another_method_goes_to_its_own_quantizer_and_keeps_mtp(bf16_folder, tmp_path):
    model, info = load(bf16_folder, output_loading_info=True, **four_bit())
    assert not any(info.values())
    assert type(model.model.layers[1].mlp.experts[3].up_proj) is Linear4bit
    model.save_pretrained(tmp_path)
    again = load(tmp_path)
    assert_same_bits(again.dormant_mtp, load(bf16_folder).dormant_mtp)

    plain = load(bf16_folder, dtype=torch.float32)
    for name, module in model.named_modules():
        if isinstance(module, Linear4bit):
            plain.get_submodule(name).weight.data = dequantize_4bit(module.weight.data, module.weight.quant_state)
    assert_close(model(IDS).logits, plain(IDS).logits, 1e-3)
    assert torch.equal(again(IDS).logits, model(IDS).logits)
    assert len(again.load_mtp()) == 1


def test_another_method_is_never_given_fp8_codes(fp8_folder, tmp_path):
    with pytest.raises(UnsupportedError, match="another method"):
        load(fp8_folder, **four_bit())
    write_checkpoint(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    with pytest.raises(UnsupportedError, match="is stored as FP8 in blocks of 128 × 128: "):
        load(tmp_path, **four_bit())


def test_another_method_leaves_nothing_random(tmp_path):
    write_checkpoint(tmp_path / "source", fp8=False, edit=lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(CheckpointError, match=r"model\.norm\.weight is missing"):
        load(tmp_path / "source", **four_bit())
    load(write_checkpoint(tmp_path / "whole", fp8=False), **four_bit()).save_pretrained(tmp_path / "out")
    with pytest.raises(CheckpointError, match=r"model\.layers\.0\.mlp\..* is missing"):
        load(tmp_path / "out", first_k_dense_replace=0)


def test_an_unknown_method_is_refused_by_name(tmp_path):
    write_checkpoint(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"quantization_config": {"quant_method": "w4afp8"}}))
    with pytest.raises(ConfigError, match="w4afp8"):
        load(tmp_path)


def test_projections_that_are_quantized_later_are_no_longer_declared_plain(bf16_folder, tmp_path):
    partly = FineGrainedFP8Config(modules_to_not_convert=["kv_b_proj"])
    load(bf16_folder, quantization_config=partly).save_pretrained(tmp_path)
    load(tmp_path, quantization_config=FineGrainedFP8Config()).save_pretrained(tmp_path)
    assert read_tensors(tmp_path)["model.layers.0.self_attn.kv_b_proj.weight"].dtype == torch.float8_e4m3fn
    assert saved_quantization(tmp_path) == BlockFp8().to_entry()


@pytest.fixture
def only_mtp_in_fp8(tmp_path):
    """As after merging an adapter into every projection of an FP8 model."""

    def edit(tensors):
        trunk = {name: tensors.pop(name) for name in list(tensors) if not name.startswith("model.layers.3.")}
        tensors.update({name: tensor.bfloat16() for name, tensor in dequantized(trunk, (32, 64)).items()})

    return write_checkpoint(tmp_path, edit=edit, quantization_config=BlockFp8((32, 64)).to_entry())


def test_the_format_of_a_dormant_fp8_layer_is_saved(only_mtp_in_fp8):
    load(only_mtp_in_fp8).save_pretrained(only_mtp_in_fp8)
    assert saved_quantization(only_mtp_in_fp8)["weight_block_size"] == [32, 64]
    assert len(load(only_mtp_in_fp8).load_mtp()) == 1
