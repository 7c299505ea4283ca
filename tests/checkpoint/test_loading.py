"""Checkpoints as they are found: whole, unusual or damaged."""

import copy
import io
import shutil

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, pipeline

from modeling_deepseek_v3 import CheckpointError, ConfigError, DeepseekV3Error, DeepseekV3ForCausalLM, DeepseekV3Model
from modeling_deepseek_v3.formats import BlockFp8
from tests.support import (
    TINY,
    assert_close,
    assert_same_bits,
    edit_config,
    read_tensors,
    stock_model,
    token_ids,
    write_checkpoint,
)

load = AutoModelForCausalLM.from_pretrained
IDS = token_ids(2, 7)
EXPERT = "model.layers.2.mlp.experts.5.up_proj.weight"
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
SHARD, INDEX = "model-00002-of-000002.safetensors", "model.safetensors.index.json"


def load_by_pipeline(folder):
    return pipeline("text-generation", str(folder)).model


both_ways = pytest.mark.parametrize("loader", [load, load_by_pipeline])


@pytest.mark.parametrize(
    "fields",
    [
        {"kv_lora_rank": 512, "qk_rope_head_dim": 64},
        {"kv_lora_rank": 128, "qk_rope_head_dim": 64},
        {"intermediate_size": 10944},
        {"quantization_config": BlockFp8((32, 64)).to_entry()},
        {"quantization_config": BlockFp8(ue8m0=True).to_entry()},
    ],
    ids=["576 rows", "192 rows", "inner width 10944", "another block", "ue8m0"],
)
def test_partial_blocks_are_exact(tmp_path, fields):
    write_checkpoint(tmp_path, num_hidden_layers=2, num_nextn_predict_layers=0, **fields)
    with torch.no_grad():
        assert_close(load(tmp_path, dtype=torch.float32)(IDS).logits, stock_model(tmp_path)(IDS).logits)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("auto", 0.04), (torch.float16, 0.005), (torch.float32, 1e-4), (torch.float64, 1e-4)]
)
def test_fp8_stays_fp8_in_any_dtype(fp8_folder, stock, dtype, tolerance):
    model = load(fp8_folder, dtype=dtype)
    weight = model.get_parameter(EXPERT)
    assert (weight.dtype, weight.requires_grad) == (torch.float8_e4m3fn, False)
    with torch.no_grad():
        logits, expected = model(IDS).logits, stock(IDS).logits
    assert logits.dtype == (torch.bfloat16 if dtype == "auto" else dtype)
    # The median token, since rounding may turn a close choice of expert.
    assert ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < tolerance


@pytest.mark.parametrize(("disable_mmap", "follows"), [(None, True), (True, False)])
def test_weights_are_views_of_their_file_unless_that_is_disabled(tmp_path, disable_mmap, follows):
    model = load(write_checkpoint(tmp_path), disable_mmap=disable_mmap)
    for shard in tmp_path.glob("*.safetensors"):
        with shard.open("r+b") as file:
            file.write(bytes(shard.stat().st_size))
    assert {not tensor.view(torch.uint8).any() for tensor in model.state_dict().values()} == {follows}


def test_changing_a_weight_leaves_its_file_alone(bf16_folder):
    load(bf16_folder).get_parameter(EXPERT).data.zero_()
    assert read_tensors(bf16_folder)[EXPERT].any()


@both_ways
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t.pop(EXPERT + "_scale_inv"), EXPERT + "_scale_inv is missing"),
        (lambda t: t.pop(EXPERT), EXPERT + " is missing"),
        (lambda t: t.pop(BIAS), BIAS + " is missing"),
        (lambda t: t.pop("lm_head.weight"), "lm_head.weight is missing"),
        (lambda t: t.pop("model.layers.3.hnorm.weight"), "hnorm.weight is missing"),
        (lambda t: t.update({EXPERT: t[EXPERT][:-1]}), EXPERT + r" has shape \[143, 160\]"),
        (lambda t: t.update({EXPERT + "_scale_inv": torch.ones(1, 2)}), r"_scale_inv has shape \[1, 2\]"),
        (lambda t: t.update({EXPERT: t[EXPERT].bfloat16()}), "scales a weight that is not quantized"),
        (lambda t: t.update({EXPERT: t[EXPERT].view(torch.int8)}), EXPERT + " cannot be read as int8"),
        (lambda t: t.update({"model.layers.0.self_attn.indexer.wk.weight": torch.ones(2)}), "indexer.wk.weight has no"),
        (lambda t: t.update({"model.layers.1.mlp.experts.gate_up_proj": torch.ones(2)}), "fused experts"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(tmp_path, loader, damage, message):
    with pytest.raises(CheckpointError, match=message):
        loader(write_checkpoint(tmp_path, edit=damage))


@both_ways
@pytest.mark.parametrize(
    ("file", "damage"),
    [
        (SHARD, lambda path: path.unlink()),
        (SHARD, lambda path: path.write_bytes(path.read_bytes()[:-1])),
        (SHARD, lambda path: path.write_bytes(b"")),
        (SHARD, lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n")),
        (SHARD, lambda path: shutil.copy(path.with_name(SHARD.replace("00002-", "00001-")), path)),
        (INDEX, lambda path: path.write_bytes(path.read_bytes()[:-9])),
        (INDEX, lambda path: path.write_text("{}")),
    ],
)
def test_a_damaged_file_is_refused_by_name(fp8_folder, tmp_path, loader, file, damage):
    damage(shutil.copytree(fp8_folder, tmp_path / "copy") / file)
    with pytest.raises(CheckpointError, match=file):
        loader(tmp_path / "copy")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_hidden_layers": 5}, "model.layers.4"),
        ({"n_routed_experts": 16}, "mlp.gate.weight"),
        ({"first_k_dense_replace": 2}, "model.layers.1.mlp.gate_proj.weight"),
        ({"vocab_size": 300, "ignore_mismatched_sizes": True}, "embed_tokens"),
    ],
)
def test_a_config_that_does_not_match_is_refused(fp8_folder, fields, message):
    with pytest.raises(CheckpointError, match=message):
        load(fp8_folder, **fields)


def test_pickled_weights_are_not_read_and_pipeline_does_not_turn_to_stock(bf16_folder, tmp_path):
    shutil.copy(bf16_folder / "config.json", tmp_path)
    torch.save(read_tensors(bf16_folder), tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"model\.safetensors"):
        load_by_pipeline(tmp_path)


def test_an_argument_that_only_stock_takes_does_not_make_pipeline_turn_to_it(bf16_folder):
    with pytest.raises(DeepseekV3Error, match="flex_attention"):
        pipeline("text-generation", str(bf16_folder), model_kwargs={"attn_implementation": "flex_attention"})


def test_our_class_refuses_a_folder_of_another_kind(tmp_path):
    with pytest.raises(ConfigError, match=r"no config\.json"):
        DeepseekV3ForCausalLM.from_pretrained(tmp_path)
    transformers.Qwen2Config().save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="qwen2"):
        DeepseekV3ForCausalLM.from_pretrained(tmp_path)


def test_fp8_tensors_without_a_quantization_config_are_read_as_fp8(tmp_path, model):
    loaded = load(edit_config(write_checkpoint(tmp_path), quantization_config=...), dtype=torch.float32)
    assert_same_bits(loaded.state_dict(), model.state_dict())
    assert loaded.config.quantization_config == BlockFp8().to_entry()


def test_bf16_tensors_with_a_stale_quantization_config_are_read_as_bf16(tmp_path, bf16_folder):
    loaded = load(edit_config(write_checkpoint(tmp_path, fp8=False), quantization_config=BlockFp8().to_entry()))
    assert_same_bits(loaded.state_dict(), load(bf16_folder).state_dict())
    assert not hasattr(loaded.config, "quantization_config")


def test_a_given_state_dict_keeps_its_scales(fp8_folder, model):
    config, tensors = AutoConfig.from_pretrained(fp8_folder), read_tensors(fp8_folder)
    loaded = DeepseekV3ForCausalLM.from_pretrained(None, config=config, state_dict=tensors, dtype=torch.float32)
    assert_same_bits(loaded.state_dict() | loaded.dormant_mtp, model.state_dict() | model.dormant_mtp)
    assert config.quantization, "the caller's config was changed"


def test_load_state_dict_never_casts_between_codes_and_values(fp8_folder, bf16_folder):
    for into, source in [(fp8_folder, bf16_folder), (bf16_folder, fp8_folder)]:
        with pytest.raises(CheckpointError, match=r"q_a_proj\.weight"):
            load(into).load_state_dict(read_tensors(source), strict=False)


def test_close_router_biases_survive_loading_casting_placing_and_saving(tmp_path):
    bias = 5 + torch.arange(8) / 1000
    model = load(write_checkpoint(tmp_path, edit=lambda tensors: tensors.update({BIAS: bias})), device_map="cpu")
    exact = dict(model.named_buffers()) | {EXPERT: model.get_parameter(EXPERT).data}
    model.half().double().to("cpu", torch.bfloat16).save_pretrained(tmp_path)
    assert_same_bits({name: model.get_parameter_or_buffer(name).data for name in exact}, exact)
    assert torch.equal(read_tensors(tmp_path)[BIAS], bias)


def test_stored_rotary_frequencies_are_ignored(tmp_path, model):
    frequencies = {f"model.layers.{layer}.self_attn.rotary_emb.inv_freq": torch.ones(56) for layer in range(4)}
    loaded = load(write_checkpoint(tmp_path, edit=lambda tensors: tensors.update(frequencies)), dtype=torch.float32)
    assert_close(loaded(IDS).logits, model(IDS).logits, 1e-6)


@pytest.mark.parametrize(("stored", "claimed"), [(1, 1), (0, 1), (1, 0), (2, 1)])
def test_mtp_layers_are_those_that_are_stored(tmp_path, stored, claimed):
    edit_config(write_checkpoint(tmp_path, num_nextn_predict_layers=stored), num_nextn_predict_layers=claimed)
    model = load(tmp_path)
    assert (len(model.model.layers), model.config.num_nextn_predict_layers) == (3, stored)
    before = model(IDS).logits
    assert len(model.load_mtp()) == len(model.load_mtp()) == stored
    assert_same_bits(model.state_dict(), read_tensors(tmp_path))
    assert torch.equal(model(IDS).logits, before)


@pytest.mark.parametrize("loader", [AutoModelForCausalLM, DeepseekV3ForCausalLM])
def test_fewer_layers_are_the_first_ones_and_none_is_taken_for_mtp(fp8_folder, model, loader):
    short = loader.from_pretrained(fp8_folder, num_hidden_layers=2, dtype=torch.float32)
    assert short.load_mtp() == []
    second = model(IDS, output_hidden_states=True).hidden_states[2]
    assert_close(short(IDS).logits, model.lm_head(model.model.norm(second)), 1e-6)


@pytest.mark.parametrize("trust_remote_code", [None, True])
@pytest.mark.parametrize("model_type", ["deepseek_v3", "kimi_k2"])
def test_code_in_a_checkpoint_never_runs(tmp_path, model_type, trust_remote_code):
    auto_map = {name: f"remote.{name}" for name in ("AutoConfig", "AutoModel", "AutoModelForCausalLM")}
    write_checkpoint(tmp_path, model_type=model_type, auto_map=auto_map)
    (tmp_path / "custom_generate").mkdir()
    for file in ("remote.py", "custom_generate/generate.py"):
        (tmp_path / file).write_text("raise SystemExit('the code ran')\n")
    assert type(load(tmp_path, trust_remote_code=trust_remote_code)) is DeepseekV3ForCausalLM
    assert (
        type(transformers.AutoModel.from_pretrained(tmp_path, trust_remote_code=trust_remote_code)) is DeepseekV3Model
    )


@pytest.mark.parametrize("loader", [AutoModelForCausalLM, DeepseekV3ForCausalLM])
def test_a_hub_id(tmp_path, model, loader):
    source = write_checkpoint(tmp_path / "blobs", auto_map={"AutoConfig": "configuration.Config"})
    repository, commit = tmp_path / "models--owner--name", "0" * 40
    for folder in ("refs", f"snapshots/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    for file in source.iterdir():
        (repository / "snapshots" / commit / file.name).symlink_to(file)

    loaded = loader.from_pretrained("owner/name", cache_dir=tmp_path, local_files_only=True, dtype=torch.float32)
    assert_same_bits(loaded.state_dict(), model.state_dict())
    loaded.save_pretrained(tmp_path / "out")
    assert AutoConfig.from_pretrained(tmp_path / "out").auto_map == {"AutoConfig": "owner/name--configuration.Config"}


@pytest.mark.parametrize("loader", [AutoModelForCausalLM, DeepseekV3ForCausalLM])
def test_an_adapter_folder_loads_its_base(fp8_folder, model, tmp_path, loader):
    adapted = get_peft_model(model, LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    assert_close(loader.from_pretrained(tmp_path, dtype=torch.float32)(IDS).logits, adapted(IDS).logits, 1e-5)


def test_only_a_new_head_is_initialized(fp8_folder, tmp_path):
    classifier, info = AutoModelForSequenceClassification.from_pretrained(fp8_folder, output_loading_info=True)
    assert info["missing_keys"] == {"score.weight"}
    assert classifier.score.weight.float().std().item() == pytest.approx(0.02, rel=0.3)
    classifier.save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="num_labels=5"):
        AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=5)
    wider = AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=5, ignore_mismatched_sizes=True)
    assert wider(IDS).logits.shape == (2, 5)


def test_initializing_again_changes_nothing_that_was_loaded_or_added(model):
    model.add_mtp()
    before = copy.deepcopy(model.state_dict())
    model.init_weights()
    assert_same_bits(model.state_dict(), before)


def test_a_single_file_in_a_subfolder(fp8_folder, tmp_path):
    (tmp_path / "fp8").mkdir()
    shutil.copy(fp8_folder / "config.json", tmp_path / "fp8")
    save_file(read_tensors(fp8_folder), tmp_path / "fp8/model.safetensors")
    loaded = DeepseekV3ForCausalLM.from_pretrained(tmp_path, subfolder="fp8")
    assert_same_bits(loaded.state_dict() | loaded.dormant_mtp, load_file(tmp_path / "fp8/model.safetensors"))


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_loaded_model_can_be_copied(model, duplicate):
    with torch.no_grad():
        expected = model(IDS).logits
        twin = duplicate(model)
        model.get_buffer(EXPERT + "_scale_inv").zero_()
        assert_close(twin(IDS).logits, expected, 1e-6)
    assert_same_bits(twin.dormant_mtp, model.dormant_mtp)


@pytest.mark.parametrize("loader", [load, DeepseekV3ForCausalLM.from_pretrained, load_by_pipeline])
def test_configs_saved_with_a_byte_order_mark_are_read(tmp_path, loader):
    write_checkpoint(tmp_path)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel({"a": 0}, "a")))
    tokenizer.save_pretrained(tmp_path)
    transformers.GenerationConfig(eos_token_id=[7, 8]).save_pretrained(tmp_path)
    for file in (tmp_path / "config.json", tmp_path / "generation_config.json"):
        file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    loaded = loader(tmp_path)
    assert type(loaded) is DeepseekV3ForCausalLM
    assert loaded.generation_config.eos_token_id == [7, 8]


def test_what_stock_saves_as_v2_is_routed_as_v2(tmp_path):
    """Its config names no `scoring_func`."""
    fields = TINY | {"model_type": "deepseek_v2", "rope_scaling": None}
    stock = transformers.DeepseekV2ForCausalLM(transformers.DeepseekV2Config(**fields, initializer_range=0.1)).float()
    stock.save_pretrained(tmp_path)
    for config in (None, stock.config):
        assert_close(DeepseekV3ForCausalLM.from_pretrained(tmp_path, config=config)(IDS).logits, stock(IDS).logits)
