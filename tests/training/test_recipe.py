"""The paper's terms, each against its formula."""

import pytest
import torch
import torch.nn.functional as F
from peft import IA3Config, PeftModel, PromptTuningConfig, get_peft_model
from peft.utils.hotswap import hotswap_adapter
from transformers import AutoModelForCausalLM

from modeling_deepseek_v3 import UnsupportedError
from modeling_deepseek_v3.layers.mask import positions_and_mask
from modeling_deepseek_v3.training import losses
from modeling_deepseek_v3.training.load import ExpertLoad, plot_expert_load, update_router_bias
from tests.support import TINY, assert_close, token_ids, write_checkpoint
from tests.training.adapting import adapted, logits

IDS = token_ids(2, 10)
WEIGHTS = {"balance_loss_weight": 0.01, "mtp_loss_weight": 0.3}
LONG, SHORT = IDS[:1], IDS[1:, :6]


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(losses, "_LOGITS_AT_ONCE", 5 * TINY["vocab_size"])
    monkeypatch.setattr(losses, "_WIDE_LOGITS_AT_ONCE", 3 * TINY["vocab_size"])


def biases(model):
    return torch.stack([x.clone() for name, x in model.named_buffers() if name.endswith("correction_bias")])


def batched(layout):
    """LONG and SHORT as one batch."""
    if layout == "packed":
        ids, positions = torch.cat([LONG, SHORT], 1), torch.cat([torch.arange(10), torch.arange(6)])[None]
        return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    padding = (4, 0) if layout == "left" else (0, 4)
    ids, mask = (torch.cat([a, F.pad(b, padding)]) for a, b in [(LONG, SHORT), (LONG > -1, SHORT > -1)])
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~mask | (mask.cumsum(1) == 1), -100)}


@pytest.mark.parametrize("skip_logits", [False, True])
@pytest.mark.parametrize("arguments", [{}, {"num_items_in_batch": torch.tensor(40)}, {"shift_labels": IDS.flip(1)}])
def test_the_loss_in_slices_is_stocks(model, stock, small_slices, skip_logits, arguments):
    labels = IDS.masked_fill(IDS % 3 == 0, -100)
    outputs = [model(IDS, labels=labels, skip_logits=skip_logits, **arguments), stock(IDS, labels=labels, **arguments)]
    assert (outputs[0].logits is None) == skip_logits
    assert_close(outputs[0].loss, outputs[1].loss, 1e-6)
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        ours, theirs = (
            torch.autograd.grad(output.loss, one.get_parameter(name), retain_graph=True)[0]
            for output, one in zip(outputs, (model, stock), strict=True)
        )
        assert_close(ours, theirs)


@pytest.mark.parametrize("skip_logits", [False, True])
def test_no_fp32_logits_are_kept_for_backward(fp8_folder, small_slices, skip_logits):
    model, kept = adapted(AutoModelForCausalLM.from_pretrained(fp8_folder)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        model(IDS, labels=IDS, skip_logits=skip_logits)
    dtypes = {x.dtype for x in kept if x.shape[-1:] == (TINY["vocab_size"],) and len(x) <= IDS.numel()}
    assert dtypes == (set() if skip_logits else {torch.bfloat16})


def test_a_batch_without_targets_adds_nothing(model):
    model.load_mtp()
    loss = model(IDS, labels=torch.full_like(IDS, -100), skip_logits=True, mtp_loss_weight=0.3).loss
    loss.backward()
    assert loss == 0 and not model.lm_head.weight.grad.any()


def test_a_custom_loss_function_gets_the_logits(model):
    model.loss_function = lambda logits, *_, **__: logits.mean()
    assert model.train()(IDS, labels=IDS, num_items_in_batch=3).loss == model(IDS).logits.mean()


def test_the_loss_is_plain_unless_asked(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(write_checkpoint(tmp_path, aux_loss_alpha=0.001, seq_aux=True))
    model.load_mtp()
    output = model.train()(IDS, labels=IDS)
    assert list(output) == ["loss", "logits", "cache"]
    assert_close(output.loss, F.cross_entropy(output.logits[:, :-1].float().mT, IDS[:, 1:]), 1e-6)


@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
def test_the_balance_loss_and_its_gradient_follow_the_formula(fp8_folder, scoring):
    model = AutoModelForCausalLM.from_pretrained(fp8_folder, dtype=torch.float32, scoring_func=scoring)
    model.activation_checkpointing_enable()
    routers, seen = [layer.mlp.gate for layer in model.model.layers[1:]], []
    for router in routers:
        router.register_forward_hook(lambda module, inputs, output: seen.append(output))
    actual, expected = model.train()(IDS, labels=IDS, balance_loss_weight=1e-4).balance_loss, 0
    for router_logits, _, chosen in seen:
        scores = router_logits.sigmoid() if scoring == "sigmoid" else router_logits.softmax(-1)
        for own_scores, own_choices in zip(scores.split(10), chosen.split(10), strict=True):
            f = 8 / (2 * 10) * own_choices.flatten().bincount(minlength=8)
            expected = expected + (f * (own_scores / own_scores.sum(-1, keepdim=True)).mean(0)).sum() / 2
    assert_close(actual, expected, 1e-6)
    assert_close(*(torch.autograd.grad(loss, routers[0].weight, retain_graph=True)[0] for loss in (actual, expected)))


def test_reentrant_checkpointing_is_refused_for_the_balance_loss(model):
    model.activation_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(UnsupportedError, match="use_reentrant=False"):
        model.train()(IDS, labels=IDS, balance_loss_weight=1e-4)


def test_the_mtp_loss_is_the_mean_of_each_depths_cross_entropy(model):
    model.add_mtp()
    output = model(IDS, labels=IDS, output_last_hidden_state=True, **WEIGHTS)
    hidden, expected = output.last_hidden_state, []
    for depth, layer in enumerate(model.load_mtp(), 1):
        positions, mask = positions_and_mask(hidden := hidden[:, :-1], None, None, None, {})
        angles = model.model.rotary_emb(hidden, positions)
        hidden = layer(hidden, IDS[:, depth:], position_embeddings=angles, attention_mask=mask)
        expected.append(F.cross_entropy(layer.shared_head.head(hidden)[:, :-1].mT, IDS[:, depth + 1 :]))
    assert len(expected) == 2
    assert_close(output.mtp_loss, sum(expected) / 2, 1e-6)
    assert_close(output.lm_loss, model(IDS, labels=IDS).loss, 1e-6)
    assert_close(output.loss, output.lm_loss + 0.01 * output.balance_loss + 0.3 * output.mtp_loss, 1e-6)


def test_the_mtp_loss_needs_a_layer(model):
    with pytest.raises(UnsupportedError, match="load_mtp"):
        model(IDS, labels=IDS, mtp_loss_weight=0.3)


@pytest.mark.parametrize("layout", ["right", "left", "packed"])
def test_padding_and_packing_change_no_term_and_no_count(model, layout):
    model.train().load_mtp()
    with ExpertLoad(model) as counter:
        long, short = (model(ids, labels=ids, **WEIGHTS) for ids in (LONG, SHORT))
        expected = counter.take()
        both = model(**batched(layout), **WEIGHTS)
        load = counter.take()
    assert_close(both.lm_loss, (9 * long.lm_loss + 5 * short.lm_loss) / 14, 1e-5)
    assert_close(both.mtp_loss, (8 * long.mtp_loss + 4 * short.mtp_loss) / 12, 1e-5)
    assert_close(both.balance_loss, (long.balance_loss + short.balance_loss) / 2, 1e-5)
    assert {layer: counts.sum() for layer, counts in load.items()} == {1: 2 * 16, 2: 2 * 16, 3: 2 * 14}
    assert all(torch.equal(load[layer], expected[layer]) for layer in load)


def test_accumulated_parts_add_up_to_the_whole_batch(model):
    model.load_mtp()
    parts = [model(ids, labels=ids, num_items_in_batch=18, **WEIGHTS).loss for ids in IDS.split(1)]
    assert_close(sum(parts), model(IDS, labels=IDS, **WEIGHTS).loss, 1e-6)


@pytest.mark.parametrize("reentrant", [False, True])
def test_only_training_passes_count_and_only_once(model, reentrant):
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    with ExpertLoad(model) as counter:
        model.eval()(IDS)
        with torch.no_grad():
            model.train()(IDS)
        model(IDS, labels=IDS).loss.backward()
    model(IDS)
    assert [counts.sum() for counts in counter.take().values()] == [2 * IDS.numel()] * 2


def test_the_bias_falls_for_overloaded_experts_and_rises_for_the_rest(model):
    before = biases(model)
    update_router_bias(model, {1: torch.tensor([9, 3, 2, 2, 0, 0, 0, 0]), 2: torch.zeros(8, dtype=torch.int64)})
    assert torch.equal(biases(model), before + torch.tensor([[-1e-3] * 2 + [1e-3] * 6, [0] * 8]))


def test_a_moved_bias_belongs_to_the_adapter(model):
    base, before, ours = logits(model, IDS), biases(model), adapted(model)
    update_router_bias(ours, {1: torch.arange(8)}, speed=0.5)
    moved = biases(model)
    with ours.disable_adapter():
        assert torch.equal(logits(ours, IDS), base)
    assert torch.equal(biases(model), moved) and not torch.equal(moved, before)
    assert torch.equal(biases(ours.unload()), before)


def test_a_loaded_adapters_bias_is_disabled_with_it(model, fp8_folder, tmp_path):
    before, ours = biases(model), adapted(model, target_modules=["o_proj"])
    update_router_bias(ours, {1: torch.arange(8)})
    ours.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(fp8_folder), tmp_path)
    assert torch.equal(biases(loaded), biases(ours))
    with loaded.disable_adapter():
        assert torch.equal(biases(loaded), before)


@pytest.mark.parametrize("through", ["peft", "transformers"])
def test_each_loaded_adapter_has_its_own_biases(model, fp8_folder, tmp_path, through):
    expected, ours = {"base": biases(model)}, adapted(model, "plain", target_modules=["o_proj"])
    for name, layer in [("first", 1), ("second", 2)]:
        ours.set_adapter("plain")
        adapted(ours, name, target_modules=["o_proj"]).set_adapter(name)
        update_router_bias(ours, {layer: torch.arange(8)})
        expected[name] = biases(model)
        assert (expected[name] != expected["base"]).any(1).tolist() == [layer == 1, layer == 2]
    ours.save_pretrained(tmp_path)

    loaded = AutoModelForCausalLM.from_pretrained(fp8_folder)
    if through == "peft":
        loaded = PeftModel.from_pretrained(loaded, tmp_path / "first", "first")
    for name in ("first", "second", "plain")[through == "peft" :]:
        loaded.load_adapter(str(tmp_path / name), name)
    for name in ("plain", "second", "first"):
        loaded.set_adapter(name)
        assert torch.equal(biases(loaded), expected.get(name, expected["base"]))
    if through == "peft":
        loaded.base_model.set_adapter(["plain", "first"])
        assert torch.equal(biases(loaded), expected["first"])
        assert torch.equal(biases(loaded.merge_and_unload(adapter_names=["second"])), expected["second"])
    else:
        loaded.disable_adapters()
        assert torch.equal(biases(loaded), expected["base"])
        loaded.enable_adapters()
        assert torch.equal(biases(loaded), expected["first"])
        loaded.delete_adapter(["first", "second"])
        assert torch.equal(biases(loaded), expected["base"])


def test_a_merged_bias_is_the_next_adapters_base(model):
    ours = adapted(model, target_modules=["o_proj"])
    update_router_bias(ours, {1: torch.arange(8)})
    moved = biases(model)
    assert torch.equal(biases(adapted(ours.merge_and_unload(), target_modules=["o_proj"]).unload()), moved)


@pytest.mark.parametrize("settings", [None, {"target_modules": ["gate"]}, {"modules_to_save": ["gate"]}], ids=str)
def test_moved_biases_are_saved_with_ia3_and_with_wrapped_routers(model, fp8_folder, tmp_path, settings):
    before, ia3 = logits(model, IDS), IA3Config(target_modules=["o_proj"], feedforward_modules=[])
    ours = adapted(model, **{"target_modules": ["o_proj"]} | settings) if settings else get_peft_model(model, ia3)
    update_router_bias(ours, {1: torch.arange(8)}, speed=0.5)
    ours.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(fp8_folder, dtype=torch.float32), tmp_path)
    assert_close(logits(loaded, IDS), logits(ours, IDS), 1e-6)
    with loaded.disable_adapter():
        assert_close(logits(loaded, IDS), before, 1e-6)


def test_hotswapping_swaps_the_biases(model, tmp_path):
    ours = adapted(model, target_modules=["o_proj"])
    expected = {"plain": biases(model)}
    ours.save_pretrained(tmp_path / "plain")
    update_router_bias(ours, {1: torch.arange(8)})
    expected["moved"] = biases(model)
    ours.save_pretrained(tmp_path / "moved")
    for name, bias in expected.items():
        hotswap_adapter(ours, str(tmp_path / name), "default")
        assert torch.equal(biases(model), bias)


def test_biases_that_a_learned_prompt_would_lose_are_not_moved(model):
    ours = get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(UnsupportedError, match="prompt"):
        update_router_bias(ours, {1: torch.arange(8)})


def test_a_model_without_a_bias_is_refused(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(write_checkpoint(tmp_path, topk_method="greedy"))
    with pytest.raises(UnsupportedError, match="greedy"):
        update_router_bias(model, {1: torch.arange(8)})


def test_the_heat_map_shows_each_layers_load_over_its_mean(model, tmp_path):
    pytest.importorskip("matplotlib")
    with ExpertLoad(model, training_only=False) as counter:
        model.generate(IDS, max_new_tokens=3)
    load = counter.take()
    drawn = plot_expert_load(load, tmp_path / "load.png").axes[0].images[0].get_array()
    assert_close(torch.tensor(drawn.data), torch.stack(list(load.values())) / (2 * 12 * 2 / 8))
    assert (tmp_path / "load.png").read_bytes().startswith(b"\x89PNG")
