"""What other tools put into a checkpoint besides packed projections: spare tensors, packed heads and side files."""

import json

import pytest
import torch
from compressed_tensors.utils.match import is_match
from modeling_deepseek_v3.conversion import convert, verify
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, FineGrainedFP8Config

from modeling_deepseek_v3 import CheckpointError, Int4Config
from modeling_deepseek_v3.checkpoint.tensors import is_projection, owner_of
from modeling_deepseek_v3.formats import read_scheme
from modeling_deepseek_v3.generation import captured
from tests.conversion.helpers import config_of
from tests.formats.checkpoints import ENTRIES, SHAPE, write_pair
from tests.support import assert_close, assert_same_bits, edit_config, read_tensors, stock_model, token_ids

load = AutoModelForCausalLM.from_pretrained
IDS = token_ids(2, 7)
EXPERT = "model.layers.1.mlp.experts.5.up_proj"
OTHERS = ("lm_head", "model.layers.2.shared_head.head", "model.layers.2.eh_proj")
DEQUANTIZE = {"quantization_config": FineGrainedFP8Config(dequantize=True)}


def add_zero_biases(tensors):
    for name in [name for name in tensors if name.endswith(".scales") and is_projection(owner_of(name))]:
        tensors[f"{owner_of(name)}.bias"] = torch.zeros(tensors[name].shape[1], dtype=torch.float16)


def add_cache_scales(tensors):
    names = [f"model.layers.{n}.self_attn.{x}_proj.{x}_scale" for n in range(3) for x in "kv"]
    tensors.update({name: torch.rand(()) for name in names})


SPARE = {"gptq": add_zero_biases, "awq": add_zero_biases, "modelopt": add_cache_scales}


@pytest.fixture(scope="module", params=SPARE)
def with_spare(request, tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp(request.param), ENTRIES[request.param], SPARE[request.param])


@pytest.fixture(scope="module", params=["int4-zeros", "fp8-static", "modelopt"])
def with_heads(request, tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp(request.param), ENTRIES[request.param] | {"ignore": []}, also=OTHERS)


def assert_loads_and_comes_back(packed, plain, out):
    with torch.no_grad():
        assert_close(load(packed, dtype=torch.float32)(IDS).logits, stock_model(plain)(IDS).logits)
    assert verify(packed, against=plain, tolerance=0).ok
    model = load(packed)
    model.save_pretrained(out / "dormant")
    model.load_mtp()
    model.resize_token_embeddings(SHAPE["vocab_size"])
    model.save_pretrained(out / "awake")
    for folder in (out / "dormant", out / "awake", convert(packed, out / "converted")):
        assert_same_bits(read_tensors(folder), read_tensors(packed))
        assert config_of(folder)["quantization_config"] == config_of(packed)["quantization_config"]


def assert_expands_as_its_twin(packed, plain, out):
    load(packed, **DEQUANTIZE).save_pretrained(out / "saved")
    assert_same_bits(read_tensors(out / "saved"), read_tensors(convert(plain, out / "bf16", to="bf16")))
    for to in ("fp8", "int4"):
        ours, expected = (convert(one, out / to / one.name, to=to) for one in (packed, plain))
        assert_same_bits(read_tensors(ours), read_tensors(expected))
        assert config_of(ours) == config_of(expected)


def test_a_spare_tensor_outside_the_model_is_refused(tmp_path):
    stray = {"nowhere.up_proj.bias": torch.zeros(3)}
    packed, _ = write_pair(tmp_path, ENTRIES["gptq"], lambda tensors: tensors.update(stray))
    with pytest.raises(CheckpointError, match=r"nowhere\.up_proj\.bias"):
        load(packed)


def test_spare_tensors_go_with_their_layer(with_spare, tmp_path):
    model = load(convert(with_spare[0], tmp_path / "trunk", drop_mtp=True))
    model.model.layers, model.config.num_hidden_layers = model.model.layers[:1], 1
    model.save_pretrained(tmp_path / "cut")
    assert not [name for name in read_tensors(tmp_path / "cut") if ".layers.1." in name]


def test_spare_tensors_change_nothing_and_are_saved_again(with_spare, tmp_path):
    assert_loads_and_comes_back(*with_spare, tmp_path)


def test_spare_tensors_go_with_their_method(with_spare, tmp_path):
    assert_expands_as_its_twin(*with_spare, tmp_path)


def test_spare_tensors_of_an_mtp_layer_move_up_with_it(tmp_path):
    packed, _ = write_pair(tmp_path, ENTRIES["modelopt"], add_cache_scales)
    name, cut = "model.layers.{}.self_attn.k_proj.k_scale", read_tensors(convert(packed, tmp_path / "cut", layers=1))
    assert cut[name.format(1)] == read_tensors(packed)[name.format(2)]
    assert name.format(2) not in cut


@pytest.mark.parametrize(
    ("method", "value", "cause"),
    [("gptq", 1e-4, "is not zero"), ("awq", torch.nan, "is not zero"), ("kimi", 0, "has no")],
)
def test_any_other_bias_is_refused_by_name(tmp_path, method, value, cause):
    bias = {f"{EXPERT}.bias": torch.zeros(128).index_fill(0, torch.tensor(77), value)}
    packed, _ = write_pair(tmp_path, ENTRIES[method], lambda tensors: tensors.update(bias))
    for route in (load, lambda folder: convert(folder, tmp_path / "out")):
        with pytest.raises(CheckpointError, match=f"{EXPERT}.bias {cause}"):
            route(packed)


def test_a_bias_that_the_config_describes_is_used(tmp_path):
    packed, plain = write_pair(tmp_path, ENTRIES["gptq"], attention_bias=True)
    assert_loads_and_comes_back(packed, plain, tmp_path)


def test_packed_heads_stay_packed(with_heads, tmp_path):
    assert_loads_and_comes_back(*with_heads, tmp_path)


def test_packed_heads_become_plain_in_another_method(with_heads, tmp_path):
    assert_expands_as_its_twin(*with_heads, tmp_path)
    load(with_heads[0], quantization_config=Int4Config()).save_pretrained(tmp_path / "at-loading")
    assert_same_bits(read_tensors(tmp_path / "at-loading"), read_tensors(tmp_path / "int4" / "plain"))


def test_packed_heads_replay_draft_and_are_planned_by_their_bytes(with_heads, monkeypatch):
    monkeypatch.setitem(captured.PLAIN_STEPS, "cpu", 0)
    model = load(with_heads[0], device_map={"model": "cpu", "lm_head": "disk"})
    stored = sum(tensor.nbytes for name, tensor in read_tensors(with_heads[0]).items() if name.startswith("lm_head."))
    assert model._split.usage["disk"].trunk_bytes == stored
    model = load(with_heads[0], dtype=torch.float32)
    expected = stock_model(with_heads[1]).generate(IDS, max_new_tokens=5)
    for options in ({}, {"use_mtp": True, "num_mtp_drafts": 1}):
        assert torch.equal(model.generate(IDS, max_new_tokens=5, **options), expected)


def test_packed_heads_train_and_grow_as_their_values_do(with_heads, tmp_path):
    losses, grown = [], []
    for folder in with_heads:
        model = load(folder, dtype=torch.float32)
        torch.manual_seed(0)
        model.add_mtp()
        losses.append(model(IDS, labels=IDS, mtp_loss_weight=1.0, skip_logits=True).loss)
        model = load(folder, dtype=torch.float32)
        torch.manual_seed(0)
        model.resize_token_embeddings(216, mean_resizing=False)
        model.save_pretrained(tmp_path / folder.name)
        grown.append({x: read_tensors(tmp_path / folder.name)[f"{x}.weight"] for x in OTHERS[:2]})
    assert_close(*losses)
    assert_same_bits(*grown)
    assert verify(tmp_path / "packed").ok


def test_a_head_that_is_merged_into_is_listed_as_plain(with_heads, tmp_path):
    settings = LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    model = get_peft_model(load(with_heads[0], dtype=torch.float32), settings)
    expected = model(IDS).logits
    model.merge_and_unload().save_pretrained(tmp_path)
    assert_close(load(tmp_path)(IDS).logits, expected)
    assert config_of(tmp_path)["quantization_config"]["ignore"] == ["lm_head"]


@torch.no_grad()
def test_a_packed_head_is_left_out_by_other_heads_and_is_never_tied(with_heads):
    expected = stock_model(with_heads[1]).model(IDS).last_hidden_state
    for auto in (AutoModel, AutoModelForSequenceClassification):
        assert_close(auto.from_pretrained(with_heads[0], dtype=torch.float32).base_model(IDS)[0], expected)
    with pytest.raises(CheckpointError, match="lm_head is quantized"):
        load(with_heads[0], tie_word_embeddings=True)


@pytest.mark.parametrize("target", ["Linear", "lm_head", "re:.*head", "re:.*_proj"])
@pytest.mark.parametrize("ignore", [[], ["lm_head"], ["re:lm_"]])
def test_the_head_is_a_target_as_in_the_library(target, ignore):
    entry = ENTRIES["kimi"] | {"ignore": ignore}
    entry["config_groups"] = {"all": entry["config_groups"]["all"] | {"targets": [target]}}
    assert read_scheme(entry).format_of("lm_head").is_packed == is_match(
        "lm_head", torch.nn.Linear(1, 1), target, ignore
    )


@pytest.mark.parametrize("change", [None, "dequantize", "merge", "convert"])
@pytest.mark.parametrize(("method", "file"), [("modelopt", "hf_quant_config.json"), ("gptq", "quantize_config.json")])
def test_a_side_file_stays_only_while_it_is_true(tmp_path, method, file, change):
    packed, plain = write_pair(tmp_path, entry := ENTRIES[method])
    if method == "modelopt":
        edit_config(packed, quantization_config=...)
        entry = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": entry["ignore"]}}
    (packed / file).write_text(json.dumps(entry))
    if change == "convert":
        convert(plain, packed, overwrite=True)
    elif change == "merge":
        get_peft_model(load(packed), LoraConfig(target_modules=[EXPERT])).merge_and_unload().save_pretrained(packed)
    else:
        load(packed, **DEQUANTIZE if change else {}).save_pretrained(packed)
    assert (packed / file).exists() == (change is None)
