"""A LoRA step beside stock's, decoding with the adapter unmerged, and adapter files. Rank 8 on every projection."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

from benchmarks import measure, shapes
from modeling_deepseek_v3 import DeepseekV3ForCausalLM


def adapted(model: Any) -> PeftModel:
    """Stock has no default targets, and its "all-linear" takes the router too."""
    targets = ["q_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    return get_peft_model(model, LoraConfig(r=8, target_modules=targets, task_type="CAUSAL_LM"))


def training_step(model: PeftModel, ids: torch.Tensor) -> Callable[[], None]:
    """Forward, backward and the optimizer that `Trainer` uses by default."""
    optimizer = torch.optim.AdamW([x for x in model.train().parameters() if x.requires_grad], 1e-4, fused=True)

    def step() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure_step(model_class: Any, folder: Path, tokens: int, repeats: int) -> tuple[float, int, int]:
    model = adapted(model_class.from_pretrained(folder, dtype=torch.bfloat16))
    with measure.PeakAnonymousMemory() as anonymous:
        seconds = measure.seconds(training_step(model, measure.random_prompt(model, tokens)), repeats)
    return seconds, measure.memory_bytes("VmHWM"), anonymous.bytes


def steps(arguments: argparse.Namespace) -> None:
    runs = {"ours, FP8": (DeepseekV3ForCausalLM, True, 3)}
    if arguments.stock:
        runs["stock, BF16"] = transformers.DeepseekV3ForCausalLM, False, 2
    rows = []
    for name, (model_class, fp8, repeats) in runs.items():
        folder = shapes.checkpoint(arguments.shape, fp8)
        seconds, *peaks = measure.in_new_process(
            measure_step, model_class, folder, arguments.tokens, arguments.repeats or repeats
        )
        speed = f"{seconds:.2f}", f"{arguments.tokens / seconds:.0f}"
        rows.append([name, *speed, *(f"{peak / measure.GB:.1f}" for peak in peaks)])
    measure.print_table(["LoRA step", "Seconds", "Tokens/s", "Peak GB", "Not file-backed"], rows)


def decode(arguments: argparse.Namespace) -> None:
    base, other = (DeepseekV3ForCausalLM.from_pretrained(shapes.checkpoint(arguments.shape)) for _ in range(2))
    models, prompt = {"base": base, "unmerged adapter": adapted(other).eval()}, measure.random_prompt(base, 32)
    rounds = [[measure.decode_seconds(model, prompt) for model in models.values()] for _ in range(5)]
    medians = torch.tensor(rounds).median(0).values.tolist()
    measure.print_table(
        ["Decode", "Tokens/s"], [[name, f"{1 / x:.1f}"] for name, x in zip(models, medians, strict=True)]
    )


def files(_: argparse.Namespace) -> None:
    """On three narrow MoE layers: the cost is in the number of modules, not in their size."""
    narrow = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 16, "num_hidden_layers": 4}
    rows = []
    for experts in (64, 256, 512):
        with tempfile.TemporaryDirectory() as scratch:
            base, adapter = Path(scratch, "base"), Path(scratch, "adapter")
            shapes.write(base, shapes.SHAPES["lite"] | narrow | {"n_routed_experts": experts}, fp8=True)
            model, fresh = (
                adapted(DeepseekV3ForCausalLM.from_pretrained(base)),
                DeepseekV3ForCausalLM.from_pretrained(base),
            )
            start = time.perf_counter()
            model.save_pretrained(adapter)
            saved = time.perf_counter()
            PeftModel.from_pretrained(fresh, adapter)
            rows.append([experts, f"{saved - start:.2f}", f"{time.perf_counter() - saved:.2f}"])
    measure.print_table(["Experts a layer", "Seconds to save", "Seconds to load"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (steps, decode, files)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="default: all")
    parser.add_argument("--shape", choices=("lite", "full-lite"), default="lite")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--repeats", type=int, help="timed steps, after one to warm up")
    parser.add_argument("--stock", action=argparse.BooleanOptionalAction, default=True, help="it needs 19 GB on lite")
    arguments = parser.parse_args()
    for name in [arguments.part] if arguments.part else parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
