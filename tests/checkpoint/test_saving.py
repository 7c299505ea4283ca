"""Saving loses nothing, and other readers understand the result."""

import importlib
import json
import shutil

import pytest
import torch
import transformers
from accelerate import cpu_offload
from peft import LoraConfig
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from modeling_deepseek_v3 import DeepseekV3ForCausalLM
from modeling_deepseek_v3.auto_map import at_repository
from tests.support import TINY, assert_close, assert_same_bits, read_tensors, stock_model, token_ids, write_checkpoint

load = AutoModelForCausalLM.from_pretrained
IDS = token_ids(2, 7)
MTP_TABLES = ("model.layers.3.embed_tokens.weight", "model.layers.3.shared_head.head.weight")


def saved_config(folder):
    return json.loads((folder / "config.json").read_text())


def share_tables(tensors):
    """As DeepSeek's checkpoints do."""
    for own, trunks in zip(MTP_TABLES, ("model.embed_tokens.weight", "lm_head.weight"), strict=True):
        tensors[own] = tensors[trunks].clone()


@pytest.mark.parametrize("fp8", [True, False])
@pytest.mark.parametrize("awake", [True, False])
def test_every_tensor_comes_back_bit_for_bit(tmp_path, fp8, awake):
    source = write_checkpoint(tmp_path / "source", fp8, edit=share_tables)
    model = load(source)
    if awake:
        (layer,) = model.load_mtp()
        assert layer.embed_tokens.weight is model.model.embed_tokens.weight
        assert layer.shared_head.head.weight is model.lm_head.weight
    model.save_pretrained(tmp_path / "out", max_shard_size="500KB")
    assert_same_bits(read_tensors(tmp_path / "out"), read_tensors(source))


@pytest.mark.parametrize("awake", [True, False])
def test_unusual_dtypes_come_back_as_they_were(tmp_path, awake):
    def edit(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("e_score_correction_bias", "o_proj.weight_scale_inv")):
                tensors[name] = tensor.bfloat16()
            elif name.endswith(("layernorm.weight", "mlp.gate.weight")):
                tensors[name] = tensor.float() * 1.0001

    source = write_checkpoint(tmp_path / "source", edit=edit)
    model = load(source)
    if awake:
        model.load_mtp()
    model.save_pretrained(tmp_path / "out")
    assert_same_bits(read_tensors(tmp_path / "out"), read_tensors(source))


def test_a_bf16_router_bias_that_training_moved_is_saved_exactly(tmp_path):
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    model = load(write_checkpoint(tmp_path, edit=lambda tensors: tensors.update({name: tensors[name].bfloat16()})))
    bias = model.get_buffer(name).add_(1e-4)
    model.save_pretrained(tmp_path)
    assert torch.equal(read_tensors(tmp_path)[name], bias)


def test_the_config_keeps_its_published_names_and_values(tmp_path):
    source = write_checkpoint(tmp_path / "source", seq_aux=True, ep_size=1)
    load(source).save_pretrained(tmp_path / "out")
    before, after = saved_config(source), saved_config(tmp_path / "out")
    assert {name: after[name] for name in before} == before
    assert not after.keys() & {"rope_parameters", "dtype", "head_dim", "num_mtp_layers"}


def test_stock_reads_what_we_save_and_we_read_what_stock_saves(bf16_folder, tmp_path):
    ours = load(bf16_folder, dtype=torch.float32)
    ours.save_pretrained(tmp_path / "ours")
    stock = transformers.DeepseekV3ForCausalLM.from_pretrained(tmp_path / "ours")
    stock.save_pretrained(tmp_path / "stock")
    assert_close(stock(IDS).logits, ours(IDS).logits)
    assert_close(load(tmp_path / "stock")(IDS).logits, ours(IDS).logits, 1e-5)


def test_we_read_the_empty_shared_experts_that_stock_saves(tmp_path):
    config = transformers.DeepseekV3Config(**TINY | {"n_shared_experts": 0, "rope_scaling": None})
    with pytest.warns(UserWarning, match="zero-element"):
        stock = transformers.DeepseekV3ForCausalLM(config)
    stock.float().save_pretrained(tmp_path)
    assert_close(load(tmp_path)(IDS).logits, stock(IDS).logits)


@pytest.mark.parametrize("shard_size", ["5GB", "1200KB", "300KB"])
def test_saving_over_the_mapped_folder_loses_nothing(tmp_path, shard_size):
    expected = {name: tensor.clone() for name, tensor in read_tensors(write_checkpoint(tmp_path)).items()}
    (tmp_path / "LICENSE").write_text("terms")
    for _ in range(2):  # the second time, new shards have the names of the mapped ones
        model = load(tmp_path)
        logits = model(IDS).logits
        model.save_pretrained(tmp_path, max_shard_size=shard_size)
        assert torch.equal(model(IDS).logits, logits)
        assert_same_bits(read_tensors(tmp_path), expected)
    assert (tmp_path / "LICENSE").read_text() == "terms"
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard_size != "5GB")


def test_saving_copies_no_tensor(tmp_path):
    model = load(write_checkpoint(tmp_path, edit=share_tables))
    model.load_mtp()
    with torch.profiler.profile(profile_memory=True) as profile:
        model.save_pretrained(tmp_path)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) < 1000


def test_a_given_state_dict_is_saved_with_the_dormant_mtp(fp8_folder, tmp_path):
    model, changed = load(fp8_folder), {"model.norm.weight": torch.full((160,), 2, dtype=torch.bfloat16)}
    model.save_pretrained(tmp_path, state_dict=model.state_dict() | changed)
    assert_same_bits(read_tensors(tmp_path), read_tensors(fp8_folder) | changed)


def test_variants_stand_side_by_side(fp8_folder, tmp_path):
    model = load(fp8_folder)
    model.save_pretrained(tmp_path)
    model.model.norm.weight.data.zero_()
    model.save_pretrained(tmp_path, variant="zero", max_shard_size="1MB")
    assert load(tmp_path).model.norm.weight.any()
    assert not load(tmp_path, variant="zero").model.norm.weight.any()


def test_tied_embeddings(tmp_path):
    source = write_checkpoint(tmp_path / "source", tie_word_embeddings=True)
    model = load(source)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path / "out")
    assert_same_bits(read_tensors(tmp_path / "out"), read_tensors(source))
    assert_close(model.float()(IDS).logits, stock_model(source)(IDS).logits)


def test_a_stored_head_that_differs_is_not_tied_away(fp8_folder, tmp_path):
    load(fp8_folder, tie_word_embeddings=True).save_pretrained(tmp_path)
    assert_same_bits(read_tensors(tmp_path), read_tensors(fp8_folder))


@pytest.mark.parametrize("size", [200, 230])
@pytest.mark.parametrize("mtp", ["dormant", "shared", "own"])
def test_resized_embeddings_save_and_load(tmp_path, size, mtp):
    source = write_checkpoint(tmp_path / "source", edit=share_tables if mtp == "shared" else None)
    model = load(source)
    if mtp != "dormant":
        model.load_mtp()
    model.resize_token_embeddings(size, mean_resizing=False)
    model.save_pretrained(tmp_path / "out")
    ids = IDS % 200
    assert torch.equal(load(tmp_path / "out")(ids).logits, model(ids).logits)
    before, after = read_tensors(source), read_tensors(tmp_path / "out")
    for name in MTP_TABLES:
        assert len(after[name]) == size
        assert torch.equal(after[name][:200], before[name][:200])
    (layer,) = model.load_mtp()
    assert (layer.shared_head.head.weight is model.lm_head.weight) == (mtp == "shared")


def test_the_model_without_a_head_saves_and_loads(fp8_folder, tmp_path):
    model = AutoModel.from_pretrained(fp8_folder)
    model.save_pretrained(tmp_path)
    expected = {name.removeprefix("model."): tensor for name, tensor in read_tensors(fp8_folder).items()}
    del expected["lm_head.weight"]
    assert_same_bits(read_tensors(tmp_path), expected)
    again = AutoModel.from_pretrained(tmp_path)
    assert torch.equal(again(IDS).last_hidden_state, model(IDS).last_hidden_state)
    assert len(again.load_mtp()) == 1


def test_the_classifier_saves_and_loads(fp8_folder, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(fp8_folder, num_labels=3)
    model.save_pretrained(tmp_path)
    again, info = AutoModelForSequenceClassification.from_pretrained(tmp_path, output_loading_info=True)
    assert not info["missing_keys"]
    assert torch.equal(again(IDS).logits, model(IDS).logits)


def test_a_new_mtp_layer_in_an_fp8_model_is_declared_plain(tmp_path):
    model = load(write_checkpoint(tmp_path, num_nextn_predict_layers=0))
    layer = model.add_mtp()
    model.save_pretrained(tmp_path)
    config = saved_config(tmp_path)
    plain = config["quantization_config"]["modules_to_not_convert"]
    assert config["num_nextn_predict_layers"] == 1
    assert {"lm_head", "model.layers.3.self_attn.o_proj"} < set(plain)
    assert all(name == "lm_head" or name.startswith("model.layers.3.") for name in plain)
    assert_same_bits(load(tmp_path).load_mtp()[0].state_dict(), layer.state_dict())


@pytest.fixture
def with_code(tmp_path):
    auto_map = {
        "AutoConfig": "configuration.Config",
        "AutoModel": "modeling.Model",
        "AutoModelForCausalLM": "gone.Model",
    }
    folder = write_checkpoint(tmp_path / "source", model_type="kimi_k2", auto_map=auto_map)
    (folder / "configuration.py").write_text("raise SystemExit\n")
    (folder / "modeling.py").write_text("from .layers import Layer\n")
    (folder / "layers.py").write_text("from .configuration import Config\n")
    (folder / "private_notes.py").write_text("")
    return folder


@pytest.mark.parametrize("loader", [AutoModelForCausalLM, DeepseekV3ForCausalLM, AutoConfig])
def test_auto_map_is_saved_with_exactly_its_code(with_code, tmp_path, loader):
    out = tmp_path / "out"
    loader.from_pretrained(with_code).save_pretrained(out)
    assert saved_config(out)["auto_map"] == {"AutoConfig": "configuration.Config", "AutoModel": "modeling.Model"}
    assert saved_config(out)["model_type"] == "kimi_k2"
    assert {path.name for path in out.glob("*.py")} == {"configuration.py", "modeling.py", "layers.py"}
    loader.from_pretrained(out).save_pretrained(out)
    assert (out / "layers.py").read_text() == (with_code / "layers.py").read_text()


def test_auto_map_goes_when_its_code_is_gone(with_code, tmp_path):
    config = AutoConfig.from_pretrained(with_code)
    shutil.rmtree(with_code)
    config.save_pretrained(tmp_path / "out")
    assert "auto_map" not in saved_config(tmp_path / "out")


def test_auto_map_copies_nothing_from_outside_the_checkpoint(tmp_path):
    (tmp_path / "neighbour.py").write_text("")
    source = write_checkpoint(tmp_path / "source", auto_map={"AutoConfig": "../neighbour.Config"})
    load(source).save_pretrained(tmp_path / "out")
    assert "auto_map" not in saved_config(tmp_path / "out")
    assert not list((tmp_path / "out").glob("*.py"))


def test_a_tokenizers_pair_in_auto_map_is_saved_with_its_code(tmp_path):
    pair = {"AutoTokenizer": ["tokenization.Slow", None]}
    source = write_checkpoint(tmp_path / "source", auto_map=pair)
    (source / "tokenization.py").write_text("")
    load(source).save_pretrained(tmp_path / "out")
    assert saved_config(tmp_path / "out")["auto_map"] == pair
    assert (tmp_path / "out/tokenization.py").exists()
    assert at_repository(pair, "owner/name") == {"AutoTokenizer": ["owner/name--tokenization.Slow", None]}


def test_a_head_that_was_untied_by_hand_is_saved(tmp_path):
    model = load(write_checkpoint(tmp_path, tie_word_embeddings=True))
    model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight.detach())
    model.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path)(IDS).logits, model(IDS).logits)


def test_a_model_that_accelerate_offloaded_is_saved(bf16_folder, tmp_path):
    cpu_offload(load(bf16_folder), "cpu").save_pretrained(tmp_path)
    assert_same_bits(read_tensors(tmp_path), read_tensors(bf16_folder))


def test_only_the_main_process_writes(model, tmp_path):
    model.save_pretrained(tmp_path, is_main_process=False)
    assert not list(tmp_path.iterdir())


def test_a_given_head_that_differs_from_the_tied_embedding_is_saved(tmp_path):
    model, head = load(write_checkpoint(tmp_path, tie_word_embeddings=True)), torch.ones(211, 160).bfloat16()
    model.save_pretrained(tmp_path, state_dict=model.state_dict() | {"lm_head.weight": head})
    assert torch.equal(read_tensors(tmp_path)["lm_head.weight"], head)


def test_a_few_given_tensors_of_any_stride_are_saved_and_the_config_stays_true(tmp_path):
    model, given = load(write_checkpoint(tmp_path, num_nextn_predict_layers=0)), {"one": torch.arange(9.0)[4::5]}
    model.save_pretrained(tmp_path / "out", state_dict=given)
    assert read_tensors(tmp_path / "out")["one"].tolist() == [4]
    assert model.config.quantization_config == saved_config(tmp_path)["quantization_config"]


@pytest.mark.parametrize(("size", "is_sharded"), [(0, True), (1e16, False), (float("inf"), False)])
def test_extreme_shard_sizes(fp8_folder, tmp_path, size, is_sharded):
    model, index = load(fp8_folder), tmp_path / "model.safetensors.index.json"
    model.save_pretrained(tmp_path, max_shard_size=size)
    assert_same_bits(read_tensors(tmp_path), read_tensors(fp8_folder))
    assert index.exists() == is_sharded
    assert not is_sharded or json.loads(index.read_text())["metadata"]["total_parameters"] == model.num_parameters()


def test_saving_an_adapter_keeps_the_files_beside_it(model, tmp_path):
    (tmp_path / "adapter_model_best.safetensors").write_text("mine")
    model.add_adapter(LoraConfig(target_modules=["o_proj"]))
    model.save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model_best.safetensors").read_text() == "mine"


def test_a_subclass_that_is_registered_for_an_auto_class_is_named_in_the_config(fp8_folder, tmp_path, monkeypatch):
    code = "from modeling_deepseek_v3 import DeepseekV3ForCausalLM\nclass Mine(DeepseekV3ForCausalLM): pass\n"
    (tmp_path / "mine.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    mine = importlib.import_module("mine").Mine
    mine.register_for_auto_class("AutoModelForCausalLM")
    mine.from_pretrained(fp8_folder).save_pretrained(tmp_path / "out")
    assert saved_config(tmp_path / "out")["auto_map"] == {"AutoModelForCausalLM": "mine.Mine"}
