"""Inference on CPU through `generate`, beside stock Transformers on the same weights as BF16.

python -m benchmarks.inference [--shapes lite wide] [--only decode prefill ...]
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, DynamicCache

from benchmarks.measure import (
    GB,
    PeakAnonymousMemory,
    decode_seconds,
    in_new_process,
    memory_bytes,
    print_table,
    random_prompt,
    read_bandwidth,
    seconds,
)
from benchmarks.shapes import SHAPES, checkpoint

Row = tuple[str, str, str, str, str]
STOCK_EXPERTS = ("eager", "grouped_mm")
SHORT_PROMPT = 16


class Contestants:
    def __init__(self, shape: str) -> None:
        self.shape = shape

    @cached_property
    def fp8(self) -> Any:
        return AutoModelForCausalLM.from_pretrained(checkpoint(self.shape))

    @cached_property
    def bf16(self) -> Any:
        return AutoModelForCausalLM.from_pretrained(checkpoint(self.shape, fp8=False))

    @cached_property
    def stock(self) -> Any:
        return transformers.DeepseekV3ForCausalLM.from_pretrained(checkpoint(self.shape, fp8=False))

    def race(self, ours: Callable[[], float], stock: Callable[[Any], float], rounds: int = 3) -> tuple[float, float]:
        """Both times, from the round with the median ratio. They take turns, since a shared host's speed drifts.

        Stock has several ways to run experts, and gets its fastest.
        """

        def stock_with(implementation: str) -> float:
            self.stock.set_experts_implementation(implementation)
            return stock(self.stock)

        fastest = min(STOCK_EXPERTS, key=stock_with)
        times = [(ours(), stock_with(fastest)) for _ in range(rounds)]
        return sorted(times, key=lambda pair: pair[0] / pair[1])[rounds // 2]


def compared(work: str, tokens: int, ours: float, stock: float, note: str = "") -> Row:
    return work, f"{tokens / ours:.1f} tokens/s", f"{tokens / stock:.2f} tokens/s", f"{stock / ours:.1f}×", note


def bytes_per_token(model: Any) -> float:
    """The weights that one token reads: all but the embedding table and the experts that it does not choose."""
    chosen = model.config.num_experts_per_tok / model.config.n_routed_experts
    tensors = ((name, tensor) for name, tensor in model.state_dict().items() if "embed_tokens" not in name)
    return sum(tensor.nbytes * (chosen if ".experts." in name else 1) for name, tensor in tensors)


def step_seconds(model: Any, rows: int = 1, tokens: int = 24) -> float:
    return decode_seconds(model, random_prompt(model, SHORT_PROMPT // rows + 1, rows), tokens)


def share_of_bandwidth(model: Any) -> str:
    """The median of several turns of decoding and of measuring the bandwidth."""
    prefill_seconds(model, 256, repeats=1)  # maps the pages of all experts
    rounds = [(bytes_per_token(model) / step_seconds(model), read_bandwidth()) for _ in range(5)]
    rate, bandwidth = sorted(rounds, key=lambda pair: pair[0] / pair[1])[2]
    return f"{rate / GB:.0f} of {bandwidth / GB:.0f} GB/s: {rate / bandwidth:.0%}"


def long_step_seconds(model: Any, context: int, tokens: int) -> float:
    """The history is random latents, in the layout that both models use: stock's prefill would take minutes."""
    config, cache = model.config, DynamicCache(config=model.config)
    for layer in range(config.num_hidden_layers):
        history = (torch.randn(1, 1, context, width) for width in (config.kv_lora_rank, config.qk_rope_head_dim))
        cache.update(*(part.to(model.dtype) for part in history), layer)
    return decode_seconds(model, random_prompt(model, context + 1), tokens, cache=cache)


def prefill_seconds(model: Any, length: int, repeats: int, warmups: int = 0) -> float:
    prompt = random_prompt(model, length)
    return seconds(
        lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=1), repeats, warmups
    )


def decode(models: Contestants) -> Iterator[Row]:
    for name, model in (("FP8", models.fp8), ("BF16", models.bf16)):
        note = share_of_bandwidth(model)
        times = models.race(partial(step_seconds, model), partial(step_seconds, tokens=8), rounds=5)
        yield compared(f"{name} decode, short context", 1, *times, note)


def batch(models: Contestants) -> Iterator[Row]:
    rates = ", ".join(f"{rows}: {rows / step_seconds(models.fp8, rows):.0f}" for rows in (1, 2, 4, 9, 16, 32, 64))
    times = models.race(partial(step_seconds, models.fp8, 8), partial(step_seconds, rows=8, tokens=6))
    yield compared("Decode, batch 8", 8, *times, f"by batch, {rates}")


def context(models: Contestants) -> Iterator[Row]:
    for keys in (4096, 16384) if models.shape == "lite" else (4096,):
        stock = long_step_seconds(models.stock, keys, 4)  # its time goes to attention, however experts run
        yield compared(f"Decode at {keys:,}", 1, long_step_seconds(models.fp8, keys, 32), stock)


def prefill(models: Contestants) -> Iterator[Row]:
    measure = partial(prefill_seconds, length=512, repeats=1)
    yield compared("Prefill 512", 512, *models.race(partial(measure, models.fp8), measure))


def long_prefill(models: Contestants) -> Iterator[Row]:
    length = 2048 if models.shape == "wide" else 4096
    ours = prefill_seconds(models.fp8, length, repeats=1, warmups=1)
    yield compared(f"Prefill {length:,}", length, ours, prefill_seconds(models.stock, length, repeats=1))


def first_token(folder: Path, is_stock: bool) -> tuple[float, int]:
    """Seconds from `from_pretrained` to the first token, and the peak memory after a prompt that uses every expert."""
    model_class = transformers.DeepseekV3ForCausalLM if is_stock else AutoModelForCausalLM
    transformers.logging.disable_progress_bar()
    start = time.perf_counter()
    model = model_class.from_pretrained(folder)
    prefill_seconds(model, SHORT_PROMPT, repeats=1)
    elapsed = time.perf_counter() - start
    prefill_seconds(model, 512, repeats=1)
    return elapsed, memory_bytes("VmHWM")


def load(models: Contestants) -> Iterator[Row]:
    folder, stock_folder = checkpoint(models.shape), checkpoint(models.shape, fp8=False)
    for _ in range(2):  # the first round brings the files and kernels into their caches
        ours, our_peak = in_new_process(first_token, folder, False)
        stock, stock_peak = in_new_process(first_token, stock_folder, True)
    yield "Load to first token", f"{ours:.2f} s", f"{stock:.2f} s", f"{stock / ours:.1f}×", ""
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    note = f"checkpoint {size / GB:.2f} GB"
    yield "Peak memory", f"{our_peak / GB:.2f} GB", f"{stock_peak / GB:.2f} GB", f"{stock_peak / our_peak:.1f}×", note


def prefill_alone(folder: Path, length: int) -> tuple[float, int]:
    model = AutoModelForCausalLM.from_pretrained(folder)
    with PeakAnonymousMemory() as peak:
        return prefill_seconds(model, length, repeats=1), peak.bytes


def longest_prefill(models: Contestants) -> Iterator[Row]:
    if models.shape == "lite":
        elapsed, peak = in_new_process(prefill_alone, checkpoint("lite"), 32768)
        yield "Prefill 32,768", f"{32768 / elapsed:.1f} tokens/s", "", "", f"{peak / GB:.2f} GB above the weights"


def alone(models: Contestants) -> Iterator[Row]:
    """For a shape whose BF16 form does not fit in memory."""
    note, step = share_of_bandwidth(models.fp8), step_seconds(models.fp8)
    yield "FP8 decode, short context", f"{1 / step:.1f} tokens/s", "", "", note
    rate = 512 / prefill_seconds(models.fp8, 512, repeats=1)
    yield "Prefill 512", f"{rate:.1f} tokens/s", "", "", f"peak memory {memory_bytes('VmHWM') / GB:.1f} GB"


WORK = {work.__name__: work for work in (load, decode, batch, context, prefill, long_prefill, longest_prefill)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["lite", "wide"])
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for shape in arguments.shapes:
        models, works = Contestants(shape), [alone] if shape == "full-lite" else [WORK[name] for name in arguments.only]
        rows = [row for work in works for row in work(models)]
        print_table((shape, "Ours", "Stock", "Ratio", "Note"), rows)
        print()


if __name__ == "__main__":
    main()
