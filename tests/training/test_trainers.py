"""Transformers' `Trainer` and TRL's trainers."""

import math

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Trainer, TrainerCallback, TrainingArguments

from modeling_deepseek_v3 import DeepseekV3ForCausalLM, ExpertLoad, RecipeCallback, UnsupportedError, update_router_bias
from tests.support import token_ids
from tests.training.adapting import adapted, logits

IDS = token_ids(8, 10)
EXAMPLES = [{"input_ids": row, "labels": row} for row in IDS]
QUIET = {"use_cpu": True, "logging_steps": 1, "disable_tqdm": True}
RECIPE = {"balance_loss_weight": 0.01, "mtp_loss_weight": 0.3}


def trainer_of(model, folder, callback=None, **settings):
    settings = {"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 1e-3} | settings
    arguments = TrainingArguments(folder, **QUIET, **settings)
    return Trainer(model, arguments, train_dataset=EXAMPLES, callbacks=[callback] if callback else None)


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def with_mtp(folder, **settings):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **settings)
    model.load_mtp()
    return model


@pytest.mark.parametrize("kind", ["lora", "lora-on-disk", "full"])
def test_resuming_gives_the_same_losses(fp8_folder, bf16_folder, tmp_path, kind):
    def run(**resume):
        placement = {"device_map": {"": "cpu", "model.layers.1.mlp.experts": "disk"}} if "disk" in kind else {}
        model = (
            with_mtp(bf16_folder) if kind == "full" else adapted(with_mtp(fp8_folder, **placement), lora_dropout=0.1)
        )
        callback = RecipeCallback(bias_update_speed=0.05, **RECIPE)
        trainer = trainer_of(model, tmp_path, callback, save_steps=2, activation_checkpointing=True)
        trainer.train(**resume)
        return logged(trainer, "loss")

    whole = run()
    assert len(whole) == 4
    assert run(resume_from_checkpoint=str(tmp_path / "checkpoint-2")) == pytest.approx(whole, rel=1e-6)


def test_the_bias_moves_only_by_its_rule_and_each_term_is_logged(bf16_folder, tmp_path, monkeypatch):
    model, callback, reported = with_mtp(bf16_folder).train(), RecipeCallback(**RECIPE), []
    routers = {layer: model.model.layers[layer].mlp.gate for layer in (1, 2, 3)}
    before = {layer: router.e_score_correction_bias.clone() for layer, router in routers.items()}
    with ExpertLoad(model) as counter:
        whole = model(IDS, labels=IDS, **RECIPE)
    load = counter.take()

    class Reporter(TrainerCallback):
        def on_log(self, *_, logs, **__):
            reported.append(dict(logs))

    monkeypatch.setattr("transformers.trainer.get_reporting_integration_callbacks", lambda _: [Reporter])
    settings = {"gradient_accumulation_steps": 4, "activation_checkpointing": True, "weight_decay": 0.5}
    trainer = trainer_of(model, tmp_path, callback, max_steps=1, save_strategy="no", **settings)
    trainer.train()
    for layer, router in routers.items():
        assert torch.equal(callback.load[layer], load[layer])
        step = torch.where(load[layer] > load[layer].float().mean(), -1e-3, 1e-3)
        assert torch.equal(router.e_score_correction_bias, before[layer] + step)
    for name in ("loss", "lm_loss", "balance_loss", "mtp_loss"):
        assert logged(trainer, name) == [reported[0][name]] == [pytest.approx(whole[name].item(), rel=1e-5)]
    assert reported[0]["expert_load/layer_1_max"] == pytest.approx(load[1].max().item() / 20)
    assert not model._forward_hooks and not routers[1]._forward_hooks


def test_mixed_precision_trains_and_evaluates(model, tmp_path):
    ours = adapted(model, target_modules=r".*\.2\..*_proj")  # the layers below run on the inference kernels
    exact = ours(IDS, labels=IDS).loss.item()
    trainer = trainer_of(ours, tmp_path, bf16=True, per_device_train_batch_size=8, save_strategy="no")
    assert trainer.evaluate(EXAMPLES)["eval_loss"] == pytest.approx(exact, rel=0.01)
    trainer.train()
    losses = logged(trainer, "loss")
    assert losses[0] == pytest.approx(exact, rel=0.01) and losses[-1] < losses[0] - 0.02


def test_fp8_without_an_adapter_evaluates_but_does_not_train(model, tmp_path):
    trainer = trainer_of(model, tmp_path)
    assert trainer.evaluate(EXAMPLES)["eval_loss"] == pytest.approx(model(IDS, labels=IDS).loss.item())
    with pytest.raises(UnsupportedError, match="LoRA"):
        trainer.train()


@pytest.fixture
def trl():
    return pytest.importorskip("trl")


def texts(*columns):
    datasets = pytest.importorskip("datasets")
    rows = {name: token_ids(4, 5, seed).tolist() for seed, name in enumerate(columns)}
    words = {
        name: ["".join(f" w{token}" for token in row[: 2 + n]) + " " for n, row in enumerate(rows[name])]
        for name in rows
    }
    return datasets.Dataset.from_dict(words)


@pytest.mark.parametrize("by_name", [False, True])
def test_sft_trainer_with_its_defaults(trl, fp8_folder, tokenizer, tmp_path, by_name):
    model = str(fp8_folder) if by_name else AutoModelForCausalLM.from_pretrained(fp8_folder)
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(tmp_path, learning_rate=3e-3, **QUIET),
        train_dataset=texts("text"),
        processing_class=tokenizer,
        peft_config=LoraConfig(),
        callbacks=[RecipeCallback()],
    )
    trainer.train()
    losses = logged(trainer, "loss")
    assert type(trainer.model.get_base_model()) is DeepseekV3ForCausalLM
    assert trainer.model.get_base_model().model.layers[1].mlp.experts[0].up_proj.weight.dtype == torch.float8_e4m3fn
    assert losses[-1] < losses[0] - 0.5 and len(logged(trainer, "expert_load/max")) == 3


@pytest.mark.parametrize("adapter", [True, False], ids=["lora", "full"])
def test_a_name_is_dequantized_only_for_full_training_or_on_request(trl, fp8_folder, tokenizer, tmp_path, adapter):
    asked = {"peft_config": LoraConfig(), "quantization_config": FineGrainedFP8Config(dequantize=True)}
    arguments = trl.SFTConfig(tmp_path, **QUIET), None, texts("text"), None, tokenizer
    model = trl.SFTTrainer(str(fp8_folder), *arguments, **asked if adapter else {}).model
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_dpos_reference_keeps_the_biases_that_an_adapter_came_with(trl, model, tokenizer, tmp_path):
    ours = adapted(model, target_modules=["o_proj"])
    update_router_bias(ours, {1: torch.arange(8)}, speed=0.5)
    before = logits(ours, IDS)
    trainer = trl.DPOTrainer(
        ours,
        args=trl.DPOConfig(tmp_path, max_steps=1, bf16=False, **QUIET),
        train_dataset=texts("prompt", "chosen", "rejected"),
        processing_class=tokenizer,
        callbacks=[RecipeCallback(bias_update_speed=0.5)],
    )
    trainer.train()
    ours.set_adapter("ref")
    assert torch.equal(logits(ours, IDS), before)


@pytest.mark.parametrize("adapter", [True, False], ids=["lora", "full"])
def test_dpo_trainer_with_its_defaults(trl, fp8_folder, bf16_folder, tokenizer, tmp_path, adapter):
    trainer = trl.DPOTrainer(
        AutoModelForCausalLM.from_pretrained(fp8_folder if adapter else bf16_folder),
        args=trl.DPOConfig(tmp_path, learning_rate=1e-3, **QUIET),
        train_dataset=texts("prompt", "chosen", "rejected"),
        processing_class=tokenizer,
        peft_config=LoraConfig() if adapter else None,
    )
    trainer.train()
    losses = logged(trainer, "loss")
    assert losses[0] == pytest.approx(math.log(2), abs=0.03) and losses[-1] < losses[0] - 0.1


def test_losses_that_trls_own_head_would_drop_are_refused(trl, model, tokenizer, tmp_path):
    trainer = trl.SFTTrainer(
        adapted(model),
        trl.SFTConfig(tmp_path, **QUIET),
        train_dataset=texts("text"),
        processing_class=tokenizer,
        callbacks=[RecipeCallback(balance_loss_weight=1e-4)],
    )
    with pytest.raises(UnsupportedError, match="own `loss`"):
        trainer.train()
