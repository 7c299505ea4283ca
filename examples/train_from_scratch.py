"""Train a small byte-level model with DeepSeek's recipe, beside the same run without the bias update."""

import argparse
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, TrainingArguments, set_seed

from modeling_deepseek_v3 import DeepseekV3Config, RecipeCallback, plot_expert_load

LENGTH = 64
BIAS_UPDATE_SPEED = 3e-3  # the paper has 1e-3, for a far lower learning rate and far more steps
SHAPE = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,  # add_mtp() adds one
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": None,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "n_routed_experts": 16,
    "num_experts_per_tok": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.0,
}
COLUMNS = ("lm_loss", "mtp_loss", "balance_loss", "expert_load/max")


def read_examples(files: list[Path]) -> list[dict[str, torch.Tensor]]:
    text = bytearray().join(file.read_bytes() for file in files)
    if len(text) < LENGTH:
        sys.exit(f"error: the text has only {len(text)} bytes")
    rows = torch.frombuffer(text, dtype=torch.uint8).long().unfold(0, LENGTH, LENGTH)
    return [{"input_ids": row, "labels": row} for row in rows]


def train(examples: list, steps: int, bias_update_speed: float, folder: Path) -> float:
    """Saves the model and a heat map. Returns the busiest expert's load over the mean, in the last fifth of the run."""
    set_seed(0)
    model = AutoModelForCausalLM.from_config(DeepseekV3Config(**SHAPE))
    model.add_mtp()
    recipe = RecipeCallback(bias_update_speed, balance_loss_weight=1e-4, mtp_loss_weight=0.3)
    settings = TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=8,
        learning_rate=1e-3,
        warmup_steps=0.1,
        logging_steps=0.2,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=not torch.accelerator.is_available(),
    )
    trainer = Trainer(model, settings, train_dataset=examples, callbacks=[recipe])
    trainer.remove_callback(PrinterCallback)
    print(f"\nBias update speed {bias_update_speed}\n{'step':>6}" + "".join(f"{name:>17}" for name in COLUMNS))
    trainer.train()
    logs = [entry for entry in trainer.state.log_history if COLUMNS[0] in entry]
    for entry in logs:
        print(f"{entry['step']:6}" + "".join(f"{entry[name]:17.3f}" for name in COLUMNS))
    model.save_pretrained(folder)
    if find_spec("matplotlib"):
        plot_expert_load(recipe.load, folder / "expert_load.png")
    return logs[-1]["expert_load/max"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="text to learn (default: modules of Python's own library)")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--output", type=Path, default=Path("checkpoints/from-scratch"))
    arguments = parser.parse_args()
    try:
        examples = read_examples(arguments.files or sorted(Path(sysconfig.get_path("stdlib")).glob("[a-m]*.py")))
    except OSError as error:
        sys.exit(f"error: {error}")

    balanced = train(examples, arguments.steps, BIAS_UPDATE_SPEED, arguments.output / "with-bias-update")
    unbalanced = train(examples, arguments.steps, 0, arguments.output / "without")
    print(
        f"\nThe busiest expert has {balanced:.2f}× the mean load with the bias update, and {unbalanced:.2f}× without."
    )
    print(f"The models are in {arguments.output}, with their heat maps if matplotlib is installed.")


if __name__ == "__main__":
    main()
