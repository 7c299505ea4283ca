"""GGUF files through `generate`, beside C++ engines on the same file and threads.

python -m benchmarks.peers FOLDER [FOLDER ...] [--shapes flash wide] [--only decode prefill ...]

Each folder holds the `llama-bench` of ik_llama.cpp or of llama.cpp. The last one's `llama-quantize` makes the files.
"""

import argparse
import json
import statistics
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoModelForCausalLM

from benchmarks.gguf_files import gguf_file
from benchmarks.inference import STOCK_EXPERTS, long_step_seconds, prefill_seconds, share_of_bandwidth, step_seconds
from benchmarks.measure import in_new_process, print_table
from benchmarks.shapes import SHAPES, checkpoint

TYPES = ("Q4_K_M", "Q4_0", "Q8_0")
STEPS = 64
MOST_STOCK_SCORES = 2**30  # it holds them all, and more would not fit in 24 GB


class Work(NamedTuple):
    name: str
    types: tuple[str, ...]
    prompt: int = 0
    history: int = 0
    batch: int = 1
    rounds: int = 3

    def rate(self, model: Any, steps: int = STEPS) -> float:
        if self.prompt:
            return self.prompt / prefill_seconds(model, self.prompt, repeats=1, warmups=int(self.rounds > 1))
        if self.history:
            return 1 / long_step_seconds(model, self.history, steps)
        return self.batch / step_seconds(model, self.batch, steps)

    def stock_rate(self, stock: Any) -> float:
        """With the faster way to run experts, where they are most of the work."""
        ways = STOCK_EXPERTS if self.rounds > 1 else STOCK_EXPERTS[-1:]
        return max((stock.set_experts_implementation(way), self.rate(stock, steps=4))[1] for way in ways)


WORK = {
    "decode": Work("decode", TYPES),
    "batch": Work("decode, batch 8", TYPES[:1], batch=8),
    "context": Work("decode at 4,096", TYPES[:1], history=4096, rounds=1),
    "long_context": Work("decode at 16,384", TYPES[:1], history=16384, rounds=1),
    "prefill": Work("prefill 512", TYPES, prompt=512),
    "long_prefill": Work("prefill 4,096", TYPES[:1], prompt=4096, rounds=1),
}


class Engine:
    def __init__(self, folder: Path) -> None:
        self._bench = folder / "llama-bench"
        self.is_ik = (
            "--run-time-repack" in subprocess.run([self._bench, "--help"], capture_output=True, text=True).stdout
        )
        self.name = "ik_llama.cpp" if self.is_ik else "llama.cpp"

    def settings(self) -> list[str]:
        """Those that are worth trying on a CPU."""
        return ["-rtr 0", "-rtr 1"] if self.is_ik else ["-fa 0", "-fa 1"]

    def rate(self, file: Path, work: Work, setting: str) -> float:
        if work.prompt:
            test = f"-p {work.prompt} -n 0 -ub {min(work.prompt, 2048)}"
        elif work.batch > 1:  # `llama-batched-bench` gives every sequence the same token, and so the same experts
            test = f"-p {STEPS * work.batch // 4} -n 0 -b {work.batch} -ub {work.batch}"
        elif work.history:
            test = f"-p 0 -n 0 -gp {work.history},{STEPS}" if self.is_ik else f"-p 0 -n {STEPS} -d {work.history}"
        else:
            test = f"-p 0 -n {STEPS}"
        options = f"{test} {setting} -t {torch.get_num_threads()} -r {work.rounds} -o json".split()
        output = subprocess.run([self._bench, "-m", file, *options], check=True, capture_output=True, text=True).stdout
        return statistics.median(json.loads(output[output.index("[") :])[0]["samples_ts"])

    def at_its_best(self, file: Path, work: Work) -> Callable[[], float]:
        """The trial of the winning setting counts as the first turn."""
        rate, setting = max((self.rate(file, work, setting), setting) for setting in self.settings())
        rates = [rate]
        return lambda: rates.pop() if rates else self.rate(file, work, setting)


def race(shape: str, works: list[Work], folders: list[Path]) -> Iterator[list[str]]:
    """Each side's median rate. They take turns, since a shared host's speed drifts."""
    engines, plain = [Engine(folder) for folder in folders], checkpoint(shape, fp8=False)
    stock_rates = in_new_process(run_stock, plain, works)
    for type in TYPES:
        file = gguf_file(plain, type, folders[-1])
        model = AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name)
        for work in (work for work in works if type in work.types):
            work.rate(model)  # compiles kernels, and maps pages
            theirs = [engine.at_its_best(file, work) for engine in engines]
            turns = [[work.rate(model), *(turn() for turn in theirs), work.rate(model)] for _ in range(work.rounds)]
            ours = statistics.median(rate for turn in turns for rate in (turn[0], turn[-1]))
            others = [statistics.median(rates) for rates in zip(*turns, strict=True)][1:-1]
            rates = ("" if rate is None else f"{rate:.1f}" for rate in (ours, *others, stock_rates.get(work)))
            note = share_of_bandwidth(model) if work is WORK["decode"] else ""
            yield [f"{type} {work.name}", *rates, f"{ours / max(others):.2f}×", note]


def run_stock(folder: Path, works: list[Work]) -> dict[Work, float]:
    """On the BF16 weights that the files were made from."""
    transformers.logging.disable_progress_bar()
    stock = transformers.DeepseekV3ForCausalLM.from_pretrained(folder)
    fitting = (work for work in works if stock.config.num_attention_heads * work.prompt**2 <= MOST_STOCK_SCORES)
    return {work: work.stock_rate(stock) for work in fitting}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["flash", "wide"])
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    names = [Engine(folder).name for folder in arguments.folders]
    for shape in arguments.shapes:
        rows = race(shape, [WORK[name] for name in arguments.only], arguments.folders)
        print_table((shape, "Ours", *names, "Stock", "Over the best engine", "Note"), rows)
        print()


if __name__ == "__main__":
    main()
