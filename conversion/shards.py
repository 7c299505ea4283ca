"""Write safetensors files as a stream.

The safetensors library needs a whole shard in memory. Here the header is written first, from names and shapes alone,
and the file only ever grows: its size says how far an interrupted run got.
"""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from modeling_deepseek_v3.checkpoint.reading import DTYPE_NAMES
from modeling_deepseek_v3.checkpoint.tensors import TensorSpec

_DTYPE_CODES = {name: code for code, name in DTYPE_NAMES.items()}
_HEADER_ALIGNMENT = 64
_WRITES_IN_FLIGHT = 2


class Entry(NamedTuple):
    """Tensors that are computed together, such as a weight and its scale. `chunks()` yields their values in order."""

    specs: tuple[TensorSpec, ...]
    chunks: Callable[[], Iterable[Tensor]]

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs)


class ShardWriter:
    """One file, and what is still to be written of it."""

    def __init__(self, path: Path, entries: Sequence[Entry]) -> None:
        header = _header(spec for entry in entries for spec in entry.specs)
        ends = list(accumulate((entry.nbytes for entry in entries), initial=len(header)))
        on_disk = path.stat().st_size if path.exists() else 0
        finished = [end for end in ends if end <= on_disk]
        self.path, self.size = path, ends[-1]
        self.done = finished[-1] if finished else 0
        self._header = b"" if finished else header
        self._entries = entries[max(len(finished) - 1, 0) :]

    def write(self, advance: Callable[[int], object]) -> None:
        """Finish the file. A second thread writes each chunk while the next is computed."""
        with self.path.open("ab") as file, ThreadPoolExecutor(1) as writer:
            file.truncate(self.done)
            failed = False

            def append(data: memoryview) -> int:
                nonlocal failed
                if failed:  # bytes after a gap would pass for finished work
                    return 0
                failed = True
                written = file.write(data)
                failed = False
                return written

            writes: deque[Future[int]] = deque()
            for data in self._bytes():
                writes.append(writer.submit(append, data))
                if len(writes) > _WRITES_IN_FLIGHT:
                    advance(writes.popleft().result())
            for write in writes:
                advance(write.result())

    def _bytes(self) -> Iterator[memoryview]:
        yield memoryview(self._header)
        for entry in self._entries:
            nbytes = 0
            for chunk in entry.chunks():
                nbytes += chunk.nbytes
                yield chunk.contiguous().view(torch.uint8).numpy().data
            assert nbytes == entry.nbytes, f"{entry.specs[0].name} has {nbytes} bytes, not {entry.nbytes}"


def _header(specs: Iterable[TensorSpec]) -> bytes:
    described: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for spec in specs:
        end = start + spec.nbytes
        described[spec.name] = {"dtype": _DTYPE_CODES[spec.dtype], "shape": spec.shape, "data_offsets": (start, end)}
        start = end
    text = json.dumps(described, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _HEADER_ALIGNMENT)
    return len(text).to_bytes(8, "little") + text
