"""Everything that users call, beside stock, on shapes and settings that no kernel was tuned for. Worst ratio first.

python -m benchmarks.sweep [--cases odd fp32 ...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import peft
import torch
import transformers

from benchmarks.inference import SHORT_PROMPT, prefill_seconds
from benchmarks.measure import decode_seconds, in_new_process, print_table, random_prompt, seconds
from benchmarks.shapes import checkpoint

_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


@dataclass(frozen=True)
class Case:
    shape: str = "odd"
    dtype: torch.dtype = torch.bfloat16
    fp8: bool = True
    threads: int = torch.get_num_threads()
    environment: dict[str, str] = field(default_factory=dict)


CASES = {
    "odd": Case(),
    "fine-grained": Case("fine-grained"),
    "bf16-weights": Case(fp8=False),
    "fp32": Case(dtype=torch.float32),
    "fp16": Case(dtype=torch.float16),
    "one-thread": Case(threads=1),
    "avx2": Case(dtype=torch.float32, environment=_AVX2),  # without BF16 instructions, FP32 is stock's fastest
}


def timings(case: Case, is_stock: bool) -> Iterator[tuple[str, float]]:
    folder = checkpoint(case.shape, fp8=case.fp8 and not is_stock)
    model_class = transformers.DeepseekV3ForCausalLM if is_stock else transformers.AutoModelForCausalLM

    def load() -> Any:
        return model_class.from_pretrained(folder, dtype=case.dtype)

    yield "load to first token", seconds(lambda: prefill_seconds(load(), SHORT_PROMPT, repeats=1), repeats=1)
    model = load()
    for length in (16, 160, 1600):
        yield f"prefill {length}", prefill_seconds(model, length, repeats=1, warmups=length < 1000)
    for rows in (1, 3, 30):
        yield f"decode, batch {rows}", decode_seconds(model, random_prompt(model, 4, rows), 6 if is_stock else 32)
    prompt = random_prompt(model, SHORT_PROMPT)
    yield "4 beams", seconds(lambda: model.generate(prompt, num_beams=4, max_new_tokens=8), repeats=1)
    yield "forward with gradients on", seconds(lambda: model(random_prompt(model, 160)), repeats=1)

    with tempfile.TemporaryDirectory() as scratch:
        yield "save_pretrained", seconds(lambda: model.save_pretrained(f"{scratch}/model"), repeats=1, warmups=0)
        targets = ["q_b_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
        start = time.perf_counter()
        tuned = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=targets))
        yield "get_peft_model", time.perf_counter() - start
        ids = random_prompt(model, 160)
        yield "LoRA step", seconds(lambda: tuned.train()(input_ids=ids, labels=ids).loss.backward(), repeats=1)
        yield "decode with the adapter", decode_seconds(tuned.eval(), prompt, 3 if is_stock else 32)
        yield "adapter save", seconds(lambda: tuned.save_pretrained(f"{scratch}/lora"), repeats=1, warmups=0)
        base = load()
        yield "adapter load", seconds(lambda: peft.PeftModel.from_pretrained(base, f"{scratch}/lora"), 1, warmups=0)


def measure(case: Case) -> list[tuple[str, float, float]]:
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(case.threads)
    peft.get_peft_model(
        torch.nn.Sequential(torch.nn.Linear(1, 1)), peft.LoraConfig(target_modules=["0"])
    )  # its imports
    ours, stock = dict(timings(case, is_stock=False)), dict(timings(case, is_stock=True))
    return [(work, ours[work], stock[work]) for work in ours]


def start_up() -> list[tuple[str, float, float]]:
    """Whole processes, as a user starts them."""

    def run(code: str, **environment: str) -> float:
        command = [sys.executable, "-c", code]
        return seconds(
            lambda: subprocess.run(command, env=os.environ | environment, check=True, capture_output=True), 1, 0
        )

    def first_token(fp8: bool) -> str:
        load = f"AutoModelForCausalLM.from_pretrained({str(checkpoint('odd', fp8))!r})"
        generate = "generate(torch.ones(1, 16).long(), max_new_tokens=2)"
        return f"import torch; from transformers import AutoModelForCausalLM; {load}.{generate}"

    ours, stock = "import modeling_deepseek_v3; " + first_token(True), run(first_token(False))
    with tempfile.TemporaryDirectory() as kernels:
        return [
            ("import", run("import modeling_deepseek_v3"), run("from transformers import DeepseekV3ForCausalLM")),
            ("first token, compiling kernels", run(ours, NUMBA_CACHE_DIR=kernels), stock),
            ("first token, kernels cached", run(ours, NUMBA_CACHE_DIR=kernels), stock),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=["start-up", *CASES], default=["start-up", *CASES])
    results = []
    for name in parser.parse_args().cases:
        with mock.patch.dict(os.environ, CASES.get(name, Case()).environment):
            measured = in_new_process(measure, CASES[name]) if name in CASES else start_up()
        results += [(stock / ours, name, work, ours, stock) for work, ours, stock in measured]
    print_table(
        ("Case", "Work", "Ours, ms", "Stock, ms", "Ratio"),
        [
            (name, work, f"{ours * 1e3:.1f}", f"{stock * 1e3:.1f}", f"{ratio:.1f}×")
            for ratio, name, work, ours, stock in sorted(results)
        ],
    )


if __name__ == "__main__":
    main()
