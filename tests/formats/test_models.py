"""Every feature on every safetensors format, against stock on the dequantized weights."""

import copy
import json
import re

import pytest
import torch
import transformers
from compressed_tensors.utils.match import match_targets
from modeling_deepseek_v3.conversion import convert, inspect, verify
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, CompressedTensorsConfig, FineGrainedFP8Config

from modeling_deepseek_v3 import CheckpointError, DeepseekV3Error, Int4Config, UnsupportedError, plan_placement
from modeling_deepseek_v3.formats import read_scheme
from modeling_deepseek_v3.generation import captured
from tests.conversion.helpers import config_of
from tests.formats.checkpoints import BYTES, ENTRIES, INTEGERS, SHAPE, compressed, write_pair
from tests.support import (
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
EXPERT = "model.layers.1.mlp.experts.5.up_proj"


@pytest.fixture(scope="module", params=ENTRIES)
def pair(request, tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp(request.param), ENTRIES[request.param])


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("kimi"), ENTRIES["kimi"])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("plain"), False, **SHAPE)


@pytest.mark.parametrize("device_map", [None, {"": "cpu", "model.layers.1.mlp.experts": "disk"}], ids=["ram", "disk"])
def test_logits_and_replayed_drafted_text_are_stocks_and_nothing_is_expanded(pair, device_map, monkeypatch):
    monkeypatch.setitem(captured.PLAIN_STEPS, "cpu", 0)
    model, stock = load(pair[0], dtype=torch.float32, device_map=device_map), stock_model(pair[1])
    held = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    with torch.no_grad():
        assert_close(model(IDS).logits, stock(IDS).logits)
    expected = stock.generate(IDS, max_new_tokens=5)
    assert torch.equal(model.generate(IDS, max_new_tokens=5), expected)
    assert torch.equal(model.generate(IDS, max_new_tokens=5, use_mtp=True, num_mtp_drafts=1), expected)
    assert held.items() <= {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}.items()
    stored = {name: tensor for name, tensor in read_tensors(pair[0]).items() if name.startswith(EXPERT)}
    assert_same_bits({name: model.state_dict()[name] for name in stored}, stored)


@pytest.mark.parametrize("how", ["dormant", "awake", "cast", "convert"])
def test_it_comes_back_bit_for_bit(pair, tmp_path, how):
    model = load(pair[0])
    if how == "convert":
        convert(pair[0], tmp_path)
    else:
        if how == "awake":
            model.load_mtp()
        (copy.deepcopy(model).float().bfloat16() if how == "cast" else model).save_pretrained(tmp_path)
    assert_same_bits(read_tensors(tmp_path), read_tensors(pair[0]))
    assert config_of(tmp_path)["quantization_config"] == config_of(pair[0])["quantization_config"]


def test_plans_count_the_bytes_that_are_stored(pair):
    experts = sum(x.nbytes for name, x in read_tensors(pair[0]).items() if re.search(r"\.1\.mlp\.experts", name))
    plans = plan_placement(config_of(pair[0]), {"cpu": "1GB"}), inspect(pair[0], max_memory={"cpu": "1GB"}).placement
    assert {plan.usage["cpu"].expert_bytes for plan in (*plans, load(pair[0]).placement())} == {experts}


def test_conversion_reads_the_values(pair, tmp_path):
    packed, plain = pair
    assert verify(packed, against=plain, tolerance=0).ok
    for options in ({"to": "bf16"}, {"to": "fp8"}, {"to": "bf16", "model_parallel": 2}):
        ours, expected = (convert(one, tmp_path / one.name, overwrite=True, **options) for one in pair)
        assert_same_bits(read_tensors(ours), read_tensors(expected))
        assert config_of(ours) == config_of(expected)


def test_lora_trains_through_it_reloads_and_merges(pair, tmp_path):
    def tune(folder):
        model = load(folder, dtype=torch.float32)
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
        model(IDS, labels=IDS).loss.backward()
        return model, torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])

    (model, gradients), (twin, expected_gradients) = map(tune, pair)
    assert_close(gradients, expected_gradients)
    model.save_pretrained(tmp_path / "adapter")
    reloaded = PeftModel.from_pretrained(load(pair[0], dtype=torch.float32), tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    for each in (reloaded, model, load(tmp_path / "merged")):
        assert_close(each(IDS).logits, twin(IDS).logits)
    on_disk = convert(pair[0], tmp_path / "on-disk", adapter=tmp_path / "adapter")
    assert verify(on_disk, against=tmp_path / "merged", tolerance=2**-8).ok


def test_a_partly_merged_model_says_which_projections_are_plain(pair, tmp_path):
    model = get_peft_model(load(pair[0]), LoraConfig(target_modules=[EXPERT], init_lora_weights=False))
    model.merge_and_unload().save_pretrained(tmp_path)
    scheme = load(tmp_path).config.scheme
    assert scheme.entry == config_of(tmp_path)["quantization_config"]
    assert [scheme.format_of(EXPERT.replace(".5.", f".{n}.")).is_packed for n in (4, 5)] == [True, False]


@pytest.mark.parametrize("config", [FineGrainedFP8Config, CompressedTensorsConfig])
def test_dequantize_gives_a_plain_model(kimi, tmp_path, config):
    load(kimi[0], quantization_config=config(dequantize=True)).save_pretrained(tmp_path / "saved")
    assert_same_bits(read_tensors(tmp_path / "saved"), read_tensors(convert(kimi[0], tmp_path / "out", to="bf16")))
    assert "quantization_config" not in config_of(tmp_path / "saved")


@pytest.mark.parametrize("fp8", [False, True])
def test_int4_is_the_same_converted_or_asked_for_at_loading_and_packs_only_routed_experts(tmp_path, fp8):
    source = write_checkpoint(tmp_path / "source", fp8, **SHAPE)
    out = convert(source, tmp_path / "out", to="int4")
    load(source, quantization_config=Int4Config()).save_pretrained(tmp_path / "saved")
    tensors = read_tensors(out)
    assert_same_bits(read_tensors(tmp_path / "saved"), tensors)
    assert config_of(tmp_path / "saved")["quantization_config"] == config_of(out)["quantization_config"]
    for name, tensor in tensors.items():
        assert (".experts." in name) == name.endswith(("_packed", "_scale", "_shape"))
        assert ".experts." in name or name.endswith("_bias") or tensor.dtype == torch.bfloat16
    assert verify(out, against=source, tolerance=0.13).ok  # an extreme value may be cut by an eighth
    assert_same_bits(read_tensors(convert(out, tmp_path / "again", to="int4")), tensors)


def test_stock_reads_our_int4_through_the_compressed_tensors_library(plain, tmp_path):
    out = convert(plain, tmp_path / "int4", to="int4", drop_mtp=True)
    stock = transformers.DeepseekV3ForCausalLM.from_pretrained(out, dtype=torch.float32)
    theirs, ours = stock.model.layers[1].mlp.experts, read_tensors(convert(out, tmp_path / "bf16", to="bf16"))
    for expert in range(8):
        gate, up, down = (ours[f"model.layers.1.mlp.experts.{expert}.{x}_proj.weight"] for x in ("gate", "up", "down"))
        assert torch.equal(theirs.gate_up_proj[expert], torch.cat([gate, up]))
        assert torch.equal(theirs.down_proj[expert], down)


def test_widths_that_groups_do_not_divide_are_refused_before_any_work(bf16_folder, tmp_path):
    with pytest.raises(
        UnsupportedError, match=r"down_proj\.weight has shape \[160, 144\], which INT4 in groups of 32 c"
    ):
        convert(bf16_folder, tmp_path / "out", to="int4")
    with pytest.raises(UnsupportedError, match=r"down_proj\.weight has shape \[160, 144\]"):
        load(bf16_folder, quantization_config=Int4Config())
    assert not (tmp_path / "out").exists()


def test_modelopt_may_state_its_quantization_in_a_file_of_its_own(tmp_path):
    packed, plain = write_pair(tmp_path, entry := ENTRIES["modelopt"])
    edit_config(packed, quantization_config=...)
    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": entry["ignore"]}
    (packed / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    load(packed).save_pretrained(tmp_path / "saved")
    for folder in (packed, tmp_path / "saved", convert(packed, tmp_path / "converted")):
        assert verify(folder, against=plain, tolerance=0).ok


DAMAGE = {
    "weight_scale is missing": lambda tensors: tensors.pop(f"{EXPERT}.weight_scale"),
    r"weight_scale has shape \[128, 2\]": lambda tensors: tensors.update(
        {f"{EXPERT}.weight_scale": torch.ones(128, 2)}
    ),
    "weight_zero_point has no place": lambda tensors: tensors.update(
        {f"{EXPERT}.weight_zero_point": torch.ones(16, 4)}
    ),
    "up_proj.weight is missing": lambda tensors: tensors.pop(f"{EXPERT}.weight_packed"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_matrix_is_refused_by_name(tmp_path, cause):
    packed, plain = write_pair(tmp_path, ENTRIES["kimi"], edit=DAMAGE[cause])
    with pytest.raises(CheckpointError, match=cause):
        load(packed)
    assert any(re.search(cause, str(problem)) for problem in verify(packed, against=plain).problems)


@pytest.mark.parametrize(
    "entry",
    [
        compressed("pack-quantized", INTEGERS | {"num_bits": 3}),
        compressed("pack-quantized", INTEGERS) | {"kv_cache_scheme": BYTES},
        compressed("pack-quantized", INTEGERS, ["re:("]),
        compressed("pack-quantized", INTEGERS) | {"config_groups": [1]},
        compressed("pack-quantized", "int4"),
        {"quant_method": "awq", "version": "gemv"},
        {"quant_method": "gptq", "bits": 8},
        {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"},
    ],
)
def test_a_variant_that_we_do_not_read_is_refused_and_never_misread(kimi, tmp_path, entry):
    (tmp_path / "config.json").write_text(json.dumps(config_of(kimi[0]) | {"quantization_config": entry}))
    with pytest.raises(DeepseekV3Error, match="quantiz"):
        verify(kimi[0], config=tmp_path / "config.json")


@pytest.mark.parametrize("name", ["kimi", "int8", "nvfp4", "two-groups"])
def test_int4_is_made_while_loading_from_the_same_method_too(tmp_path, name):
    packed, plain = write_pair(tmp_path, ENTRIES[name])
    ours, expected = (load(x, dtype=torch.float32, quantization_config=Int4Config(64)) for x in (packed, plain))
    assert ours.get_submodule(EXPERT).format.group == 64
    assert_same_bits(ours.state_dict(), expected.state_dict())


@pytest.mark.parametrize("narrow", [r"re:.*experts\.\d.*", "re:model.*experts.*", EXPERT])
@pytest.mark.parametrize("order", [1, -1])
def test_overlapping_groups_resolve_as_in_the_library(narrow, order):
    groups = [("a", "re:.*mlp.*proj", 8), ("b", narrow, 4)][::order]
    groups = {name: {"targets": [target], "weights": INTEGERS | {"num_bits": bits}} for name, target, bits in groups}
    winner = match_targets(EXPERT, torch.nn.Linear(1, 1), [group["targets"][0] for group in groups.values()])[0]
    scheme = read_scheme(compressed("pack-quantized", None) | {"config_groups": groups})
    assert scheme.format_of(EXPERT).bits == (4 if winner == narrow else 8)


def test_reordered_gptq_needs_its_groups(tmp_path):
    packed, _ = write_pair(tmp_path, ENTRIES["gptq"], lambda tensors: tensors.pop(f"{EXPERT}.g_idx"))
    with pytest.raises(CheckpointError, match=r"up_proj\.g_idx is missing"):
        load(packed)


@pytest.mark.parametrize(
    ("method", "name", "group"),
    [
        ("gptq", f"{EXPERT}.g_idx", 4),
        ("gptq", "model.layers.2.self_attn.o_proj.g_idx", -1),  # of the MTP layer
        ("int4-reordered", f"{EXPERT}.weight_g_idx", 2),
    ],
)
def test_a_group_that_does_not_exist_is_refused_on_every_route(tmp_path, method, name, group):
    def damage(tensors):
        tensors[name] = tensors[name].index_fill(0, torch.tensor(5), group)

    packed, plain = write_pair(tmp_path, ENTRIES[method], damage)
    sound = load(write_pair(tmp_path / "sound", ENTRIES[method])[0])
    sound.load_mtp()
    routes = [
        lambda: load(packed),
        lambda: load(packed, quantization_config=Int4Config()),
        lambda: type(sound).from_pretrained(None, config=sound.config, state_dict=read_tensors(packed)),
        lambda: sound.load_state_dict(read_tensors(packed)),
        lambda: convert(packed, tmp_path / "out", to="bf16"),
    ]
    for route in routes:
        with pytest.raises(CheckpointError, match=f"{name} names a group"):
            route()
    for report in (verify(packed), verify(packed, against=plain), verify(plain, against=packed)):
        assert [problem[:2] for problem in report.problems] == [("value", name)]


@pytest.mark.parametrize("how", ["stale config", "its own config"])
def test_awq_is_held_as_its_files_are(tmp_path, how):
    packed, plain = write_pair(tmp_path, ENTRIES["awq"])
    if how == "stale config":
        edit_config(packed, quantization_config=ENTRIES["awq"] | {"modules_to_not_convert": ["mlp.gate"]})
    asked = {"quantization_config": transformers.AwqConfig(bits=4)} if how == "its own config" else {}
    load(packed, **asked).save_pretrained(tmp_path / "saved")
    assert_same_bits(read_tensors(tmp_path / "saved"), read_tensors(packed))
    with torch.no_grad():
        assert_close(load(tmp_path / "saved", dtype=torch.float32)(IDS).logits, stock_model(plain)(IDS).logits)


@torch.no_grad()
def test_merging_on_disk_keeps_the_models_precision(plain):
    base = load(plain, dtype=torch.float32, device_map={"": "cpu", "model.layers.1": "disk"})
    model = get_peft_model(base, LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False))
    expected = model(IDS).logits
    assert_close(model.merge_and_unload()(IDS).logits, expected, 1e-5)


def test_only_rotations_that_are_folded_into_the_weights_load(tmp_path):
    def rotated(location):
        rotation = {"type": "hadamard", "apply": [{"targets": ["re:.*o_proj"], "location": location}]}
        entry = ENTRIES["kimi"] | {"transform_config": {"config_groups": {"R1": rotation}}}
        return write_pair(tmp_path / location, ENTRIES["kimi"]), entry

    (packed, _), entry = rotated("weight_output")
    assert load(edit_config(packed, quantization_config=entry)).get_submodule(EXPERT).format.is_packed
    (packed, _), entry = rotated("input")
    with pytest.raises(UnsupportedError, match="transform_config"):
        load(edit_config(packed, quantization_config=entry))


@torch.no_grad()
def test_a_cache_that_the_config_quantizes_stays_exact(tmp_path):
    scales = {f"model.layers.{n}.self_attn.{x}_scale": torch.full((1,), 0.05).bfloat16() for n in (0, 1) for x in "kv"}
    packed, plain = write_pair(tmp_path, ENTRIES["kimi"], lambda tensors: tensors.update(scales))
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
    edit_config(packed, quantization_config=ENTRIES["kimi"] | {"kv_cache_scheme": cache})
    model, stock = load(packed, dtype=torch.float32), stock_model(plain)
    assert_close(model(IDS).logits, stock(IDS).logits)
    assert torch.equal(model.generate(IDS, max_new_tokens=4), stock.generate(IDS, max_new_tokens=4))
