"""Precisions, shards, shortening, and what is carried over."""

import json

import pytest
import torch
import transformers
from modeling_deepseek_v3.conversion import convert, output, verify
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from modeling_deepseek_v3 import CheckpointError, UnsupportedError
from modeling_deepseek_v3.formats import BlockFp8
from tests.conversion.helpers import config_of, run_command
from tests.support import TINY, assert_close, assert_same_bits, dequantized, read_tensors, token_ids, write_checkpoint

EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
ROUTER = "model.layers.1.mlp.gate.weight"


@pytest.fixture(autouse=True)
def short_bands(monkeypatch):
    """So that the tiny matrices, too, are converted in several bands."""
    monkeypatch.setattr("modeling_deepseek_v3.checkpoint.tensors._BAND_ELEMENTS", 1)


def rounded(tensors, dtype):
    return {name: tensor if name.endswith("correction_bias") else tensor.to(dtype) for name, tensor in tensors.items()}


@pytest.mark.parametrize(("to", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_fp8_becomes_the_fp32_product_rounded_once(fp8_folder, tmp_path, to, dtype):
    out = convert(fp8_folder, tmp_path / "out", to=to)
    assert_same_bits(read_tensors(out), rounded(dequantized(read_tensors(fp8_folder)), dtype))
    source = config_of(fp8_folder)
    del source["quantization_config"]
    assert config_of(out) == source | {"torch_dtype": str(dtype).removeprefix("torch.")}


def test_stock_loads_the_bf16_output_and_gives_our_logits(fp8_folder, tmp_path):
    out = convert(fp8_folder, tmp_path / "out", to="bf16")
    config = transformers.DeepseekV3Config.from_pretrained(out)
    stock, info = transformers.DeepseekV3ForCausalLM.from_pretrained(
        out, config=config, dtype=torch.float32, output_loading_info=True
    )
    assert not info["missing_keys"]
    ours, ids = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32), token_ids(2, 9)
    with torch.no_grad():
        assert_close(ours(ids).logits, stock(ids).logits)


@pytest.mark.parametrize("ue8m0", [False, True])
@pytest.mark.parametrize("plain", ["bf16", "fp16"])
def test_exactly_deepseeks_tensors_are_quantized(bf16_folder, tmp_path, plain, ue8m0):
    source = convert(bf16_folder, tmp_path / "source", to=plain)
    out = convert(source, tmp_path / "out", to="fp8", ue8m0=ue8m0)
    expected = rounded(read_tensors(source), torch.bfloat16)
    for name, tensor in read_tensors(source).items():
        if "_proj" in name and "eh_proj" not in name:
            expected[name], expected[name + "_scale_inv"] = BlockFp8(ue8m0=ue8m0).quantize(tensor)
    assert_same_bits(read_tensors(out), expected)
    assert config_of(out)["quantization_config"].get("scale_fmt") == ("ue8m0" if ue8m0 else None)


@pytest.mark.parametrize("to", [None, "fp8"])
def test_fp8_stays_as_it_is(fp8_folder, tmp_path, to):
    assert_same_bits(read_tensors(convert(fp8_folder, tmp_path / "out", to=to)), read_tensors(fp8_folder))
    assert config_of(tmp_path / "out") == config_of(fp8_folder)


def test_fp8_is_quantized_again_for_ue8m0(fp8_folder, tmp_path):
    tensors = read_tensors(convert(fp8_folder, tmp_path / "out", to="fp8", ue8m0=True))
    codes, scale = BlockFp8(ue8m0=True).quantize(dequantized(read_tensors(fp8_folder))[EXPERT])
    assert_same_bits({0: tensors[EXPERT], 1: tensors[EXPERT + "_scale_inv"]}, {0: codes, 1: scale})


def test_another_block_size_is_honoured(tmp_path):
    quantization = {"quant_method": "fp8", "weight_block_size": [48, 32]}
    source = write_checkpoint(tmp_path / "source", quantization_config=quantization)
    expected = rounded(dequantized(read_tensors(source), (48, 32)), torch.bfloat16)
    assert_same_bits(read_tensors(convert(source, tmp_path / "out", to="bf16")), expected)


@pytest.mark.parametrize("ue8m0", [False, True])
def test_an_all_zero_block_gives_no_nan(tmp_path, ue8m0):
    source = write_checkpoint(tmp_path / "source", fp8=False, edit=lambda tensors: tensors[EXPERT][:128, :128].zero_())
    weight = dequantized(read_tensors(convert(source, tmp_path / "out", to="fp8", ue8m0=ue8m0)))[EXPERT]
    assert not weight[:128, :128].any()
    assert_close(weight, read_tensors(source)[EXPERT], 0.07)


@pytest.mark.parametrize(
    ("to", "value", "message"),
    [("fp16", -70000.0, "which FP16 cannot"), ("fp8", torch.nan, "NaN or infinity"), ("fp8", torch.inf, "NaN or inf")],
)
def test_values_that_the_target_cannot_hold_are_refused(tmp_path, to, value, message):
    source = write_checkpoint(tmp_path / "source", fp8=False, edit=lambda tensors: tensors[EXPERT][-1, -1].fill_(value))
    with pytest.raises(CheckpointError, match=f"{EXPERT} .*{message}"):
        convert(source, tmp_path / "out", to=to)
    assert not (tmp_path / "out").exists()


def test_routing_is_not_rounded(tmp_path):
    def edit(tensors):
        tensors[BIAS], tensors[ROUTER] = 5 + torch.arange(8) / 1000, tensors[ROUTER].float() * 1.0001

    source = write_checkpoint(tmp_path / "source", edit=edit)
    before, after = read_tensors(source), read_tensors(convert(source, tmp_path / "out", to="fp16"))
    assert torch.equal(after[BIAS], before[BIAS]) and torch.equal(after[ROUTER], before[ROUTER])


def test_the_files_decide_what_is_fp8_and_not_the_config(fp8_folder, tmp_path):
    source = convert(fp8_folder, tmp_path / "source")
    (source / "config.json").write_text(json.dumps(config_of(source) | {"quantization_config": None}))
    assert config_of(convert(source, tmp_path / "out")) == config_of(fp8_folder)


def test_shards_keep_to_their_size_and_their_index(fp8_folder, tmp_path):
    out = convert(fp8_folder, tmp_path / "out", shard_size="300KB")
    shards = {path.name: load_file(path) for path in out.glob("*.safetensors")}
    sizes = [sum(tensor.nbytes for tensor in shard.values()) for shard in shards.values()]
    assert 250_000 < max(sizes) <= 300_000
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {name: file for file, shard in shards.items() for name in shard}
    assert index["metadata"]["total_size"] == sum(sizes)


def test_a_large_checkpoint_gets_a_shard_for_each_writing_thread(fp8_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(output, "_SMALL_CHECKPOINT", 10**6)
    assert len(list(convert(fp8_folder, tmp_path / "default").glob("*.safetensors"))) == 8
    assert len(list(convert(fp8_folder, tmp_path / "asked", shard_size="5GB").glob("*.safetensors"))) == 1


def test_odd_sizes_leave_files_that_the_safetensors_library_reads(tmp_path):
    source = write_checkpoint(tmp_path / "source", hidden_size=33, moe_intermediate_size=7)
    assert_same_bits(read_tensors(convert(source, tmp_path / "out")), read_tensors(source))
    expected = rounded(dequantized(read_tensors(source)), torch.bfloat16)
    assert_same_bits(read_tensors(convert(tmp_path / "out", tmp_path / "plain", to="bf16")), expected)


@pytest.mark.parametrize("dense", [1, 3])
def test_first_layers_keep_mtp_behind_them(tmp_path, dense):
    source = write_checkpoint(tmp_path / "source", first_k_dense_replace=dense)
    out = convert(source, tmp_path / "out", layers=2)
    kept = {name: tensor for name, tensor in read_tensors(source).items() if ".layers.2." not in name}
    assert_same_bits(read_tensors(out), {name.replace("layers.3.", "layers.2."): kept[name] for name in kept})
    model = AutoModelForCausalLM.from_pretrained(out)
    assert model.config.num_hidden_layers == 2 and len(model.load_mtp()) == 1


def test_a_trial_needs_only_the_shards_of_its_layers(fp8_folder, tmp_path):
    source = convert(fp8_folder, tmp_path / "source", shard_size="300KB")
    max(source.glob("*.safetensors")).unlink()
    out = convert(source, tmp_path / "out", layers=1, drop_mtp=True)
    assert verify(out).ok and config_of(out)["num_nextn_predict_layers"] == 0
    assert {name.split(".")[2] for name in read_tensors(out) if ".layers." in name} == {"0"}


def test_mtp_that_is_claimed_but_absent_is_no_longer_claimed(fp8_folder, tmp_path):
    source = convert(fp8_folder, tmp_path / "source", drop_mtp=True)
    (source / "config.json").write_text(json.dumps(config_of(fp8_folder)))
    assert config_of(convert(source, tmp_path / "out"))["num_nextn_predict_layers"] == 0


@pytest.mark.parametrize("auto_class", ["AutoModel", "AutoModelForSequenceClassification"])
def test_other_heads_are_converted(fp8_folder, tmp_path, auto_class):
    load = getattr(transformers, auto_class).from_pretrained
    model = load(fp8_folder)
    model.save_pretrained(tmp_path / "source")
    assert_same_bits(load(convert(tmp_path / "source", tmp_path / "out")).state_dict(), model.state_dict())


@pytest.mark.parametrize("head", [{}, {"lm_head.weight": torch.ones(211, 160, dtype=torch.bfloat16)}])
def test_a_tied_head_is_written_if_it_was_stored(tmp_path, head):
    source = write_checkpoint(tmp_path / "source", tie_word_embeddings=True, edit=lambda tensors: tensors.update(head))
    assert_same_bits(read_tensors(convert(source, tmp_path / "out")), read_tensors(source))


def test_side_files_and_named_code_are_carried_over_and_nothing_else(tmp_path):
    auto_map = {"AutoConfig": "configuration_deepseek.Config", "AutoModel": "absent.Model"}
    source = write_checkpoint(tmp_path / "source", auto_map=auto_map)
    carried = ["tokenizer.json", "tokenizer_config.json", "tiktoken.model", "chat_template.jinja", "LICENSE-MODEL"]
    carried += ["generation_config.json", "additional_chat_templates/tools.jinja", "configuration_deepseek.py"]
    for name in [*carried, "hf_token.txt", "train.py"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(f"raise SystemExit({name!r})")
    out = convert(source, tmp_path / "out")
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in carried)
    assert not (out / "hf_token.txt").exists() and not (out / "train.py").exists()
    assert config_of(out)["auto_map"] == {"AutoConfig": auto_map["AutoConfig"]}


def test_a_single_file_and_a_config_with_a_bom_are_read(fp8_folder, tmp_path):
    save_file(read_tensors(fp8_folder), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config_of(fp8_folder), indent=1), "utf-8-sig", newline="\r\n")
    assert_same_bits(read_tensors(convert(tmp_path, tmp_path / "out")), read_tensors(fp8_folder))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "int3"}, "must be one of fp8, int4, bf16, fp16"),
        ({"to": "bf16", "ue8m0": True}, "needs --to fp8"),
        ({"layers": 0}, "from 1 to 3"),
        ({"layers": 4}, "from 1 to 3"),
        ({"model_parallel": 0}, "at least 1"),
        ({"model_parallel": 1, "shard_size": "1GB"}, "one file a rank"),
        ({"shard_size": "big"}, "is no size"),
    ],
)
def test_bad_options_are_refused(fp8_folder, tmp_path, options, message):
    with pytest.raises(UnsupportedError, match=message):
        convert(fp8_folder, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_damaged_source_is_refused(tmp_path):
    source = write_checkpoint(tmp_path / "source", edit=lambda tensors: tensors.pop(EXPERT + "_scale_inv"))
    with pytest.raises(CheckpointError, match=f"{EXPERT}_scale_inv is missing"):
        convert(source, tmp_path / "out", to="bf16")


def test_pickled_weights_are_not_read(fp8_folder, tmp_path):
    torch.save(read_tensors(fp8_folder), tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(json.dumps(config_of(fp8_folder)))
    with pytest.raises(CheckpointError, match="pickled ones are never read"):
        convert(tmp_path, tmp_path / "out")


def test_the_command_needs_no_gpu_no_triton_and_no_transformers(fp8_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    absent = "sys.modules['triton'] = sys.modules['transformers'] = None"
    run_command(absent, "convert", fp8_folder, tmp_path / "out", "--to", "bf16")
    assert_same_bits(read_tensors(tmp_path / "out"), rounded(dequantized(read_tensors(fp8_folder)), torch.bfloat16))


def test_the_empty_shared_experts_that_stock_saves_are_left_out(tmp_path):
    empty = {"model.layers.1.mlp.shared_experts.up_proj.weight": torch.ones(0, 160)}
    source = write_checkpoint(tmp_path / "source", n_shared_experts=0, edit=lambda tensors: tensors.update(empty))
    assert verify(source).ok
    assert read_tensors(convert(source, tmp_path / "out")).keys() == read_tensors(source).keys() - empty.keys()


def test_plain_projections_among_fp8_ones_are_declared_under_their_new_names(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(write_checkpoint(tmp_path / "source", num_nextn_predict_layers=0))
    model.add_mtp()
    model.save_pretrained(tmp_path / "source")
    before = config_of(tmp_path / "source")["quantization_config"]["modules_to_not_convert"]
    after = config_of(convert(tmp_path / "source", tmp_path / "out", layers=2))["quantization_config"]
    assert set(after["modules_to_not_convert"]) == {name.replace("layers.3.", "layers.2.") for name in before}


YARN = TINY["rope_scaling"]


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}, "rope_scaling": YARN},
        {"rope_parameters": YARN | {"rope_theta": 500.0}, "rope_scaling": None},
        {"rope_parameters": YARN, "rope_scaling": {"type": "linear", "factor": 2, "rope_theta": 500.0}},
        {"dtype": None},
        {"dtype": "float32"},
    ],
    ids=["YaRN added by hand", "new names", "both", "null dtype", "two dtypes"],
)
def test_a_config_with_old_and_new_names_means_the_same_after_conversion(tmp_path, fields):
    source = write_checkpoint(tmp_path / "source", **fields)
    out = convert(source, tmp_path / "out")
    before, after = (AutoModelForCausalLM.from_pretrained(folder)(token_ids(1, 40)).logits for folder in (source, out))
    assert torch.equal(after, before)
    assert config_of(out)["torch_dtype"] == str(before.dtype).removeprefix("torch.")
