"""What the benchmarks share: clocks, this machine's limits, memory, separate processes and tables."""

import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import torch
import transformers

GB = 1e9


def seconds(work: Callable[[], object], repeats: int = 3, warmups: int = 1) -> float:
    """The median time of a call."""
    times = []
    for _ in range(warmups + repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warmups:])


def read_bandwidth() -> float:
    """Bytes a second that all threads read from a buffer far larger than any cache: the best of several passes."""
    buffer = torch.ones(2**28)
    reads = (buffer.sum, buffer.view(torch.int32).max, lambda: buffer.view(4, -1).sum(1))
    return buffer.nbytes / min(seconds(read, repeats=1, warmups=0) for read in reads * 3)


class TokenClock(transformers.generation.BaseStreamer):
    """A streamer that notes when `generate` hands over the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    @property
    def step_seconds(self) -> float:
        """The median time from one new token to the next."""
        return statistics.median(later - earlier for earlier, later in pairwise(self.times[1:]))


def random_prompt(model: Any, length: int, batch: int = 1, seed: int = 0) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, model.config.vocab_size, (batch, length), generator=generator).to(model.device)


def decode_seconds(model: Any, prompt: torch.Tensor, tokens: int = 32, **arguments: Any) -> float:
    """The time of one greedy step of `generate`."""
    clock = TokenClock()
    mask = torch.ones_like(prompt)
    model.generate(input_ids=prompt, attention_mask=mask, max_new_tokens=tokens, streamer=clock, **arguments)
    return clock.step_seconds


def memory_bytes(field: str) -> int:
    """A line of /proc/self/status: VmHWM is the peak resident size, RssAnon what no file backs."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(f"{field}:"))
    return int(line.split()[1]) * 1024


class PeakAnonymousMemory:
    """The most memory that no file backed while the block ran, sampled every 5 ms: Linux keeps no such peak."""

    def __enter__(self) -> Self:
        self.bytes = memory_bytes("RssAnon")
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def _watch(self) -> None:
        while not self._done.wait(0.005):
            self.bytes = max(self.bytes, memory_bytes("RssAnon"))

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """For figures that an earlier one would spoil: peak memory, and the first call."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, with aligned columns."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |", flush=True)
