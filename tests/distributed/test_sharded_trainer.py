"""`Trainer` on several ranks against the same steps in one process."""

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import Trainer, TrainingArguments

from modeling_deepseek_v3.training.callback import RecipeCallback
from modeling_deepseek_v3.training.load import ExpertLoad, update_router_bias
from tests.distributed.ranks import load, on_ranks
from tests.support import assert_close, token_ids

STEPS, RATE, CLIP, BIAS_SPEED = 2, 0.5, 0.1, 0.01


def train(model, folder, rows):
    """Each step takes all the rows, one to a microbatch."""
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=len(rows) // dist.get_world_size(),
        activation_checkpointing=True,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=CLIP,
        logging_steps=1,
        eval_strategy="steps",
        save_steps=1,
        save_only_model=True,
        load_best_model_at_end=True,
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data, callbacks=[RecipeCallback(BIAS_SPEED)])
    trainer.train()
    trainer.save_model(folder / "trained")
    dist.barrier()
    return [(log["loss"], log["grad_norm"]) for log in trainer.state.log_history if "grad_norm" in log]


def train_alone(model, rows):
    optimizer, history = torch.optim.SGD(model.parameters(), RATE), []
    with ExpertLoad(model.train()) as counter:
        for _ in range(STEPS):
            loss = model(rows, labels=rows).loss
            loss.backward()
            history.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item()))
            optimizer.step()
            optimizer.zero_grad()
            # Each rank here counts the whole batch. A multiple of the load gives the same update.
            update_router_bias(model, counter.take(), BIAS_SPEED)
    return history


def assert_same_run(history, saved, alone, rows):
    before = {name: tensor.clone() for name, tensor in alone.state_dict().items()}
    expected_history = train_alone(alone, rows)
    assert all(norm > CLIP for _, norm in expected_history)
    assert_close(torch.tensor(history), torch.tensor(expected_history))
    tensors, moved = saved.state_dict(), []
    for name, expected in alone.state_dict().items():
        assert_close(tensors[name], expected, 1e-6)
        moved += [] if torch.equal(expected.float(), before[name].float()) else [name]
    assert any("e_score_correction_bias" in name for name in moved)
    assert any(".experts.7." in name for name in moved)


@pytest.mark.parametrize("mode", ["experts", "fsdp", None], ids=["experts", "fsdp", "ddp"])
@on_ranks(2)
def test_full_training(bf16_folder, tmp_path, mode):
    rows = token_ids(4, 6)
    history = train(load(bf16_folder, mode), tmp_path, rows)
    assert_same_run(history, load(tmp_path / "trained"), load(bf16_folder), rows)


@pytest.mark.parametrize("mode", ["experts", "fsdp", None], ids=["experts", "fsdp", "ddp"])
@on_ranks(2)
def test_lora_on_fp8(fp8_folder, tmp_path, mode):
    rows, start = token_ids(4, 6), tmp_path / "start"
    if dist.get_rank() == 0:
        get_peft_model(
            load(fp8_folder), LoraConfig(r=4, target_modules=["o_proj", "up_proj"], init_lora_weights=False)
        ).save_pretrained(start)
    dist.barrier()
    model, alone = (PeftModel.from_pretrained(load(fp8_folder, how), start, is_trainable=True) for how in (mode, None))
    history = train(model, tmp_path, rows)
    assert_same_run(history, PeftModel.from_pretrained(load(fp8_folder), tmp_path / "trained"), alone, rows)
