"""A split model computes what the whole one does."""

import copy

import pytest
import torch
from accelerate import infer_auto_device_map
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from modeling_deepseek_v3 import ops
from modeling_deepseek_v3.layers import experts as experts_module
from tests.placement.splits import CPU, EVERYWHERE, EXPERTS, GPU, IDS, ON_DISK, SPLITS, load, logits
from tests.support import assert_close, assert_same_bits, read_tensors, token_ids, write_checkpoint

PADDING = torch.tensor([[0] * 3 + [1] * 9, [1] * 12])


def generated(model, **arguments):
    inputs = {"input_ids": IDS.to(model.device), "attention_mask": PADDING.to(model.device)}
    return model.generate(**inputs, max_new_tokens=3, **arguments).tolist()


@pytest.mark.parametrize("split", SPLITS)
def test_a_split_equals_the_whole_model(fp8_folder, model, gpus, split):
    placed = load(fp8_folder, **SPLITS[split])
    before = placed.placement()
    assert len(before.usage) > 1 or split == "one GPU"
    assert_close(logits(placed), logits(model), 1e-5)
    assert generated(placed) == generated(model)
    assert placed.placement().device_map == before.device_map


@pytest.mark.parametrize("split", ["layers", "embedding on the CPU"])
@pytest.mark.parametrize("arguments", [{"cache_implementation": "static"}, {"num_beams": 2}, {"use_mtp": True}])
def test_other_ways_to_generate(fp8_folder, model, gpus, split, arguments):
    placed = load(fp8_folder, **SPLITS[split])
    assert generated(placed, **arguments) == generated(model, **arguments)


@pytest.mark.parametrize("device_map", ["cpu", "disk", "auto", ON_DISK])
@pytest.mark.parametrize("folder", ["fp8_folder", "bf16_folder"])
def test_ram_and_disk_give_the_same_bits(request, folder, device_map):
    folder = request.getfixturevalue(folder)
    placed = AutoModelForCausalLM.from_pretrained(folder, device_map=device_map)
    assert torch.equal(logits(placed), logits(AutoModelForCausalLM.from_pretrained(folder)))


def test_the_simulation_catches_a_stray_tensor(model, gpus):
    model.model.layers[0].self_attn.to(GPU[1])
    with pytest.raises(RuntimeError, match="got tensors on"):
        logits(model)


def test_the_most_specific_entry_wins_and_a_prefix_is_no_match(tmp_path, gpus):
    folder = write_checkpoint(tmp_path, n_routed_experts=16, num_hidden_layers=2, num_nextn_predict_layers=0)
    placed = load(folder, device_map={f"{EXPERTS}.1": "disk", EXPERTS: "cuda:1", "": 0, f"{EXPERTS}.13": "cpu"})
    others = [0, *range(2, 13), 14, 15]
    assert placed.placement().experts(1) == {1: others, "cpu": [13], "disk": [1]}
    assert placed.get_submodule(f"{EXPERTS}.12.up_proj").weight_scale_inv.device == GPU[1]


@pytest.mark.parametrize("whole", [None, ["DeepseekV3DecoderLayer"]])
def test_maps_from_accelerate_work(fp8_folder, model, gpus, whole):
    limits = {0: "1MB", 1: "1.2MB", "cpu": "1MB"}
    device_map = infer_auto_device_map(model, limits, no_split_module_classes=whole)
    assert len(set(device_map.values())) > 2
    assert_close(logits(load(fp8_folder, device_map=device_map)), logits(model), 1e-5)


def test_a_model_on_one_gpu_is_an_ordinary_one(fp8_folder, gpus):
    placed = load(fp8_folder, device_map="cuda:2")
    assert {tensor.device for tensor in (*placed.parameters(), *placed.buffers())} == {GPU[2]}
    assert not hasattr(placed, "hf_device_map")
    assert not any("forward" in vars(module) for module in placed.modules())


def test_a_default_device_is_a_device_map(fp8_folder, gpus):
    with torch.device(GPU[1]):
        placed = load(fp8_folder)
    assert {tensor.device for tensor in (*placed.parameters(), *placed.buffers())} == {GPU[1]}


def test_the_other_classes_split_too(fp8_folder, gpus):
    bare = load(fp8_folder, AutoModel, device_map={"": 0, "layers.1.mlp.experts.2": "disk", "norm": 1})
    assert bare.placement().experts(1)["disk"] == [2]
    assert_close(bare(IDS).last_hidden_state.cpu(), load(fp8_folder, AutoModel)(IDS).last_hidden_state, 1e-5)
    classifier = load(fp8_folder, AutoModelForSequenceClassification, device_map={"model": 0, "score": 1})
    assert classifier.score.weight.device == GPU[1]
    assert logits(classifier).shape == (2, 2)


def test_tied_tables_stay_one_tensor(tmp_path, gpus):
    folder = write_checkpoint(tmp_path, tie_word_embeddings=True)
    placed = load(folder, device_map={"": 0, "model.embed_tokens": 1})
    assert placed.lm_head.weight is placed.model.embed_tokens.weight
    assert placed.lm_head.weight.device == GPU[1]
    assert_close(logits(placed), logits(load(folder)), 1e-5)


def test_experts_that_a_user_moves_or_hooks_are_honoured(model, gpus):
    expected, rows = logits(model), []
    experts = model.to(GPU[0]).get_submodule(EXPERTS)
    experts[0].to(GPU[1])
    experts[1].down_proj.to(CPU)
    experts[2].to(GPU[2]).register_forward_hook(lambda _, inputs, output: rows.append(inputs[0].device))
    assert_close(logits(model), expected, 1e-5)
    assert rows == [GPU[2]]


def test_every_device_has_its_tokens_before_any_starts(fp8_folder, gpus, monkeypatch):
    experts = load(fp8_folder, device_map=EVERYWHERE).get_submodule(EXPERTS)
    run = ops.experts
    monkeypatch.setattr(ops, "experts", lambda x, *rest: gpus.log.append(x.device) or run(x, *rest))
    x, gates = torch.randn(2, 160, device=GPU[0]), torch.ones(2, 2, device=GPU[0])
    indices = torch.tensor([[3, 1], [0, 4]], device=GPU[0])
    gpus.log.clear()
    with torch.no_grad():
        experts(x, indices, gates)
    events = [event[:2] if isinstance(event, tuple) else event for event in gpus.log]
    sent = [(GPU[0], GPU[1])] * 3 + [(GPU[0], CPU)] * 3  # and nothing to GPU 2, whose expert was not chosen
    assert events == [*sent, GPU[0], GPU[1], CPU, (GPU[1], GPU[0]), (CPU, GPU[0])]


@pytest.mark.parametrize(("length", "grad", "streams"), [(1, False, False), (100, False, True), (100, True, False)])
def test_weights_travel_only_for_a_long_prefill(fp8_folder, model, gpus, monkeypatch, length, grad, streams):
    monkeypatch.setattr(experts_module, "_FLOPS_PER_THREAD", 400e9 / torch.get_num_threads())  # 20 rows an expert
    placed, ids = load(fp8_folder, device_map={"": 0, EXPERTS: "cpu"}), token_ids(1, length)
    gpus.log.clear()
    with torch.set_grad_enabled(grad):
        actual = placed(ids).logits.cpu()
    matrices = gpus.log.count((CPU, GPU[0], 144 * 160))
    assert 0 < matrices < 3 * 8 if streams else matrices == 0
    assert_close(actual, logits(model, ids), 1e-5)
    assert placed.placement().experts(1) == {"cpu": list(range(8))}


def test_saving_writes_the_same_bits_and_moves_nothing(fp8_folder, gpus, tmp_path):
    placed = AutoModelForCausalLM.from_pretrained(fp8_folder, device_map=EVERYWHERE)
    before = placed.placement().device_map
    placed.save_pretrained(tmp_path)
    assert_same_bits(read_tensors(tmp_path), read_tensors(fp8_folder))
    assert placed.placement().device_map == before


def test_a_cast_or_copy_keeps_the_split_and_a_move_ends_it(fp8_folder, model, gpus):
    placed = load(fp8_folder, **SPLITS["layers"])
    assert list(placed.float().placement().usage) == [0, 1, 2, "disk"]
    placed.to(GPU[1])
    assert list(placed.placement().usage) == [1]
    assert not hasattr(placed, "hf_device_map")
    assert_close(logits(placed), logits(model), 1e-5)


def test_a_deep_copy_stands_alone(fp8_folder, model):
    placed = load(fp8_folder, device_map=ON_DISK)
    copied = copy.deepcopy(placed)
    placed.model.norm.weight.data.zero_()
    assert torch.equal(logits(copied), logits(model))


@pytest.mark.parametrize(
    ("device_map", "devices"),
    [
        (EVERYWHERE, {"cpu"}),
        ("auto", {0, 1, 2}),
        (EVERYWHERE | {"model.layers.3": 2, "model.layers.3.mlp.experts.1": "disk"}, {2, "disk"}),
    ],
)
def test_the_mtp_layer_finds_a_place(fp8_folder, model, gpus, device_map, devices):
    placed = load(fp8_folder, device_map=device_map)
    assert not placed.placement().experts(3)
    assert all(tensor.is_cpu for tensor in placed.dormant_mtp.values())
    assert generated(placed, use_mtp=True) == generated(model, use_mtp=True)
    assert placed.placement().experts(3).keys() == devices
    assert placed.model.layers[3].eh_proj.weight.device == (GPU[2] if "disk" in devices else GPU[0])
