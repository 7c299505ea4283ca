"""A file's keys become the right config, its tensors stay in it, and a bad one is refused by name."""

import random
import struct
import sys
from pathlib import Path

import pytest
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from modeling_deepseek_v3 import (
    CheckpointError,
    DeepseekV3Config,
    DeepseekV3Error,
    DeepseekV3ForCausalLM,
    UnsupportedError,
)
from modeling_deepseek_v3.checkpoint.gguf import GgufModel, finding
from modeling_deepseek_v3.checkpoint.gguf.config import read_config
from modeling_deepseek_v3.checkpoint.gguf.container import read_parts
from tests.gguf_files.writing import CONFIG

QUICK = {"types": ("Q8_0",), "mtp": False}
WIDTH = CONFIG["hidden_size"]


def read(file):
    return GgufModel.read(str(file.folder / file.name))


def without(*keys):
    return {f"deepseek2.{key}": None for key in keys}


def test_the_config_is_the_original_one(file):
    assert CONFIG.items() <= read(file).config.items()
    config = AutoConfig.from_pretrained(file.folder, gguf_file="m-00002-of-00003.gguf", n_group=1)
    assert type(config) is DeepseekV3Config
    assert (config.n_group, config.num_nextn_predict_layers, config.tie_word_embeddings) == (1, 1, False)


@pytest.mark.parametrize(
    ("vocabulary", "experts", "expected"),
    [
        (320, 4, (1, 1, "greedy", "softmax", 32)),
        (129280, 256, (8, 4, "group_limited_greedy", "softmax", 32)),
        (102400, 160, (8, 3, "group_limited_greedy", "softmax", 32)),
        (163840, 384, (1, 1, "greedy", "softmax", 1)),
        (154880, 64, (1, 1, "greedy", "sigmoid", 32)),
    ],
)
def test_an_old_file_gets_what_its_model_was_trained_with(write, vocabulary, experts, expected):
    missing = without("expert_group_count", "expert_group_used_count", "expert_gating_func", "expert_weights_norm")
    missing |= without("expert_weights_scale", "rope.scaling.yarn_log_multiplier")
    file = write(**QUICK, keys=missing | {"deepseek2.expert_count": experts})
    _, metadata, tensors = read_parts(file.name, file.folder.joinpath, lambda _: None)
    table = tensors["token_embd.weight"]
    tensors["token_embd.weight"] = table._replace(stored=table.stored._replace(shape=(vocabulary, 1)))
    del tensors["blk.1.exp_probs_b.bias"]
    config = read_config(metadata, tensors)
    routing = [config[field] for field in ("n_group", "topk_group", "topk_method", "scoring_func")]
    assert (*routing, config["rope_scaling"]["beta_fast"]) == expected
    assert (config["norm_topk_prob"], config["routed_scaling_factor"]) == (False, 1)
    assert "mscale_all_dim" not in config["rope_scaling"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_packed_weights_are_views_of_the_files(file):
    model = file.load()
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    spans = [[int(end, 16) for end in row[0].split("-")] for row in maps if row[-1].startswith(str(file.folder))]
    for name, tensor in model.named_parameters():
        assert any(start <= tensor.data_ptr() < stop for start, stop in spans), name


def test_a_hub_id_fetches_every_part_but_its_tokenizer_only_the_first(file, monkeypatch):
    asked = []

    def cached_file(repository, name, **options):
        asked.append((repository, name, options["subfolder"]))
        return str(file.folder / name)

    monkeypatch.setattr(finding, "cached_file", cached_file)
    parts = [("some/model", path.name, "Q4") for path in sorted(file.folder.iterdir())]
    transformers.AutoTokenizer.from_pretrained("some/model", gguf_file=file.name, subfolder="Q4")
    assert set(asked) == {parts[0]}
    model = AutoModelForCausalLM.from_pretrained("some/model", gguf_file=file.name, subfolder="Q4")
    assert set(asked) == set(parts)
    assert model.name_or_path == "some/model"


def test_a_missing_renamed_or_truncated_part_is_refused(write):
    file = write(**QUICK, parts=3)
    first, second, third = sorted(file.folder.iterdir())
    third.write_bytes(third.read_bytes()[:-40])
    with pytest.raises(CheckpointError, match=f"{third.name} is truncated: output.weight"):
        file.load()
    second.unlink()
    with pytest.raises(CheckpointError, match=f"{second.name} is missing"):
        transformers.pipeline("text-generation", str(file.folder), model_kwargs={"gguf_file": file.name})
    first.write_bytes((whole := first.read_bytes())[:2000])
    with pytest.raises(CheckpointError, match=f"{first.name} is truncated"):
        file.load()
    (file.folder / "one.gguf").write_bytes(whole)
    with pytest.raises(CheckpointError, match=r"one\.gguf is part 1 of 3"):
        file._replace(name="one.gguf").load()


@pytest.mark.parametrize(("type", "named"), [(139, "unknown type 139"), (15, "type Q8_K")])
def test_a_type_that_cannot_be_decoded_is_refused(write, type, named):
    file = write(**QUICK)
    data = bytearray((file.folder / file.name).read_bytes())
    struct.pack_into("<I", data, data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8, type)
    (file.folder / file.name).write_bytes(data)
    with pytest.raises(UnsupportedError, match=f"token_embd.weight has the {named}"):
        file.load()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"edit": lambda stored: stored.pop("blk.1.attn_v_b.weight")}, "blk.1.attn_v_b.weight is missing"),
        ({"edit": lambda stored: stored.pop("blk.1.ffn_up_exps.weight")}, "experts.0.up_proj.weight is missing"),
        ({"edit": lambda stored: stored.update(rope_freqs=stored["output_norm.weight"])}, "rope_freqs has no place"),
        ({"keys": {"deepseek2.attention.kv_lora_rank": 96}}, "kv_a_proj_with_mqa.weight has shape"),
        (
            {"keys": {"deepseek2.feed_forward_length": 96}},
            rf"gate_proj.weight has shape \[\d+, {WIDTH}\], .* \[96, {WIDTH}\]",
        ),
        ({"keys": {"deepseek2.expert_count": 8}}, "is no stack of 8 experts"),
        ({"keys": {"deepseek2.block_count": 2**30}}, "claims 1,073,741,824 layers"),
        ({"keys": {"deepseek2.block_count": "two"}}, "block_count is of type str"),
        ({"keys": without("embedding_length")}, "lacks the key deepseek2.embedding_length"),
        ({"keys": {"deepseek2.attention.temperature_scale": 0.1}}, "temperature_scale is 0.1"),
        ({"keys": {"deepseek2.expert_gating_func": 3}}, "expert_gating_func is 3"),
        ({"keys": {"deepseek2.rope.scaling.type": "longrope"}}, "longrope"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_this_model_is_refused(write, options, named):
    with pytest.raises(DeepseekV3Error, match=named):
        write(**QUICK, **options).load()


def test_another_architecture_is_refused_by_our_classes_and_left_to_stock_by_the_auto_classes(write):
    file = write(**QUICK, keys={"general.architecture": "llama"})
    assert type(AutoConfig.from_pretrained(file.folder, gguf_file=file.name)) is transformers.LlamaConfig
    for ours in (DeepseekV3Config, DeepseekV3ForCausalLM):
        with pytest.raises(UnsupportedError, match="architecture 'llama'"):
            file.load(ours)


@pytest.mark.parametrize("length", [0, 3, 20, 50, None])
def test_a_file_that_names_no_architecture_is_refused_by_name(write, length):
    file = write(**QUICK)
    path = file.folder / file.name
    path.write_bytes(b"version https://git-lfs.github.com/spec/v1\n" if length is None else path.read_bytes()[:length])
    for auto in (AutoConfig, AutoModelForCausalLM, transformers.AutoTokenizer):
        with pytest.raises(CheckpointError, match=f"{file.name} is truncated, damaged or no GGUF file"):
            auto.from_pretrained(file.folder, gguf_file=file.name)


def test_a_config_overrides_the_files_keys_wherever_stock_would_read_it(write, tmp_path):
    file = write(**QUICK)
    config = AutoConfig.from_pretrained(file.folder, gguf_file=file.name, routed_scaling_factor=7.0)
    config.save_pretrained(tmp_path / "config")
    for model in (file.load(config=config), file.load(DeepseekV3ForCausalLM, config=str(tmp_path / "config"))):
        assert model.config.routed_scaling_factor == 7


def test_another_librarys_quantizer_is_refused(file):
    with pytest.raises(UnsupportedError, match="quantization_config"):
        file.load(quantization_config=BitsAndBytesConfig(load_in_8bit=True))


def test_damage_to_the_header_is_refused_or_harmless(write):
    file = write(**QUICK, keys=dict.fromkeys(("tokenizer.ggml.merges", "tokenizer.ggml.token_type")))
    path, draw, refusals = file.folder / file.name, random.Random(0), 0
    header = path.read_bytes()[: read(file).metadata.header.data_offset]
    for place in [*range(4, 24, 4), *draw.sample(range(len(header) - 8), 100)]:
        with path.open("r+b") as opened:
            opened.write(header[:place] + draw.choice([b"\xff" * 8, b"\0" * 8, b"\x7f"]))
            opened.write(header[opened.tell() :])
        try:
            read(file)
        except DeepseekV3Error:
            refusals += 1
    assert refusals > 50
