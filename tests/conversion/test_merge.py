"""A merged checkpoint computes what peft computes with the adapter beside the weights."""

import peft
import pytest
import torch
from modeling_deepseek_v3.conversion import convert
from transformers import AutoModelForCausalLM

from modeling_deepseek_v3 import CheckpointError, UnsupportedError
from modeling_deepseek_v3.formats import BlockFp8
from tests.conversion.helpers import config_of
from tests.support import (
    assert_close,
    assert_same_bits,
    dequantized,
    read_tensors,
    stock_model,
    token_ids,
    write_checkpoint,
)

O_PROJ = "model.layers.1.self_attn.o_proj.weight"


@pytest.fixture(scope="module")
def fp32_folder(tmp_path_factory):
    """Merging into FP32 rounds nothing, which allows a tight comparison."""

    def widen(tensors):
        tensors.update({name: tensor.float() for name, tensor in tensors.items()})

    return write_checkpoint(tmp_path_factory.mktemp("fp32"), fp8=False, edit=widen, torch_dtype="float32")


def trained(model, folder, **settings):
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings)).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.03 * torch.randn_like(parameter)
    adapted.save_pretrained(folder, save_embedding_layers=False)  # else peft asks the hub for the vocabulary
    return adapted


@pytest.mark.parametrize(
    ("load", "settings"),
    [
        (AutoModelForCausalLM.from_pretrained, {"target_modules": ["up_proj", "down_proj", "kv_b_proj"]}),
        (stock_model, {"target_modules": ["o_proj"], "target_parameters": ["gate_up_proj", "experts.down_proj"]}),
        (stock_model, {"target_modules": ["o_proj"], "use_dora": True, "modules_to_save": ["lm_head"]}),
    ],
    ids=["per expert", "fused by stock", "DoRA and a saved head"],
)
def test_merged_logits_are_the_adapted_ones(fp32_folder, tmp_path, monkeypatch, load, settings):
    monkeypatch.setattr("modeling_deepseek_v3.checkpoint.tensors._BAND_ELEMENTS", 1)
    adapted, ids = trained(load(fp32_folder), tmp_path / "adapter", **settings), token_ids(2, 16)
    out = convert(fp32_folder, tmp_path / "out", adapter=tmp_path / "adapter")
    with torch.no_grad():
        assert_close(AutoModelForCausalLM.from_pretrained(out)(ids).logits, adapted(ids).logits)


def test_fp8_becomes_bf16_unless_fp8_is_asked_for(fp8_folder, tmp_path):
    adapted = trained(stock_model(fp8_folder), tmp_path / "adapter", target_modules=["o_proj"])
    base = read_tensors(fp8_folder)
    merged = dequantized(base)[O_PROJ] + adapted.model.model.layers[1].self_attn.o_proj.get_delta_weight("default")

    out = convert(fp8_folder, tmp_path / "default", adapter=tmp_path / "adapter")
    assert "quantization_config" not in config_of(out) and read_tensors(out)[O_PROJ].dtype == torch.bfloat16
    assert_close(read_tensors(out)[O_PROJ], merged, 2**-8)

    tensors = read_tensors(convert(fp8_folder, tmp_path / "fp8", adapter=tmp_path / "adapter", to="fp8"))
    assert_close(tensors[O_PROJ + "_scale_inv"], BlockFp8().quantize(merged)[1], 1e-6)
    assert_close(dequantized(tensors)[O_PROJ], merged, 2**-4)
    untouched = [name for name in base if "o_proj" not in name]
    assert_same_bits({name: tensors[name] for name in untouched}, {name: base[name] for name in untouched})


def test_the_adapters_tokenizer_replaces_the_whole_of_the_bases(tmp_path):
    base, adapter = write_checkpoint(tmp_path / "base"), tmp_path / "adapter"
    trained(stock_model(base), adapter, target_modules=["o_proj"])
    for folder, own in ((base, "special_tokens_map.json"), (adapter, "chat_template.jinja")):
        for name in (own, "tokenizer_config.json", "LICENSE"):
            (folder / name).write_text(folder.name)
    out = convert(base, tmp_path / "out", adapter=adapter)
    side_files = {
        path.name: path.read_text() for path in out.iterdir() if not path.name.startswith(("model", "config"))
    }
    assert side_files == {"chat_template.jinja": "adapter", "tokenizer_config.json": "adapter", "LICENSE": "base"}


def test_an_adapter_of_another_model_is_refused(fp8_folder, tmp_path):
    trained(stock_model(fp8_folder), tmp_path / "adapter", target_modules=["o_proj"])
    with pytest.raises(CheckpointError, match="o_proj"):
        convert(write_checkpoint(tmp_path / "other", v_head_dim=32), tmp_path / "out", adapter=tmp_path / "adapter")
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_change_of_a_tied_embedding_is_refused(fp8_folder, tmp_path):
    trained(stock_model(fp8_folder), tmp_path / "adapter", target_modules=["embed_tokens"])
    tied = write_checkpoint(tmp_path / "tied", tie_word_embeddings=True)
    with pytest.raises(UnsupportedError, match="tied head"):
        convert(tied, tmp_path / "out", adapter=tmp_path / "adapter")
