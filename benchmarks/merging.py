"""How much of a fine-tune survives a merge into an FP8 checkpoint, kept as BF16 or quantized again."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import PeftModel
from transformers import AutoTokenizer

from benchmarks import measure
from modeling_deepseek_v3 import DeepseekV3ForCausalLM, ops
from modeling_deepseek_v3.training.adapters import read_adapter


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("adapter", type=Path)
    parser.add_argument("chats", type=Path, help="JSONL, as for examples/fine_tune.py")
    parser.add_argument("--strength", type=float, default=1.0, help="scales the update: below 1, a gentler fine-tune")
    arguments = parser.parse_args()

    model = DeepseekV3ForCausalLM.from_pretrained(arguments.checkpoint, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(arguments.checkpoint)
    chats = [json.loads(line)["messages"] for line in arguments.chats.read_bytes().splitlines() if line.strip()]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")

    def predictions(one: Any) -> torch.Tensor:
        return one(**batch).logits[batch["attention_mask"].bool()].float().log_softmax(-1)

    updates = read_adapter(arguments.adapter, model.config.architecture).updates
    modules = {name: model.get_submodule(name.removesuffix(".weight")) for name in updates}
    originals = {name: module.operand() for name, module in modules.items()}
    untuned, tuned = predictions(model), PeftModel.from_pretrained(model, arguments.adapter)
    for module in tuned.modules():
        if hasattr(module, "scale_layer"):
            module.scale_layer(arguments.strength)
    wanted = predictions(tuned)

    def row(name: str, actual: torch.Tensor) -> list[str]:
        kept = whole = 0.0
        for key, update in updates.items():
            change = update.b @ update.a * (update.scaling * arguments.strength)
            now, before = (ops.dequantize(x, torch.float32) for x in (modules[key].operand(), originals[key]))
            kept, whole = kept + ((now - before) * change).sum(), whole + change.square().sum()
        return [name, f"{kept / whole:.0%}", f"{F.kl_div(actual, wanted, reduction='batchmean', log_target=True):.4f}"]

    rows = [row("No adapter", untuned)]
    rows.append(row("Merged, BF16", predictions(tuned.merge_and_unload())))
    for key, module in modules.items():
        module.set_weight(ops.quantize(module.weight, originals[key].format))
    rows.append(row("Merged, FP8 again", predictions(model)))
    measure.print_table(["Model", "Share of the update", "KL from the unmerged model"], rows)


if __name__ == "__main__":
    main()
