"""Write safetensors files as a stream.

The safetensors library needs a whole shard in memory. Here the header is written first, from names and shapes alone,
and the file only ever grows: its size says how far an interrupted run got.
"""

import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from .tensors import DTYPES, TensorSpec

if TYPE_CHECKING:
    from torch import Tensor

_HEADER_ALIGNMENT = 64


class Entry(NamedTuple):
    """Tensors that are computed together, such as a weight and its scale. `chunks()` yields their values in order."""

    specs: tuple[TensorSpec, ...]
    chunks: Callable[[], Iterable["Tensor"]]

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs)


class ShardWriter:
    """One file, and what is still to be written of it."""

    def __init__(self, path: Path, entries: Sequence[Entry], metadata: Mapping[str, str] = {}) -> None:
        entries = sorted(entries, key=lambda entry: -DTYPES[entry.specs[0].dtype][1])  # which keeps each aligned
        header = _header((spec for entry in entries for spec in entry.specs), metadata)
        ends = list(accumulate((entry.nbytes for entry in entries), initial=len(header)))
        on_disk = path.stat().st_size if _begins_with(path, header) else 0
        finished = [end for end in ends if end <= on_disk]
        self.path, self.size = path, ends[-1]
        self.done = finished[-1] if finished else 0
        self._header = b"" if finished else header
        self._entries = entries[max(len(finished) - 1, 0) :]

    def write(self) -> Iterator[int]:
        """Finish the file, yielding the size of each step."""
        import torch

        with self.path.open("ab") as file:
            file.truncate(self.done)
            file.seek(self.done)
            yield file.write(self._header)
            for entry in self._entries:
                end = file.tell() + entry.nbytes
                for chunk in entry.chunks():
                    flat = chunk.detach().cpu().contiguous().as_strided([chunk.numel()], [1])
                    yield file.write(flat.view(torch.uint8).numpy().data)
                assert file.tell() == end, f"the values of {entry.specs[0].name} do not match its shape and dtype"
            file.flush()
            os.fsync(file.fileno())


def write_shards(writers: Sequence[ShardWriter], advance: Callable[[int], object], workers: int) -> None:
    """Several at a time, sharing out PyTorch's threads: writing costs most, and only one thread can write to a file."""
    import torch

    threads, stop = torch.get_num_threads(), threading.Event()
    workers = min(len(writers), threads, workers)

    def finish(writer: ShardWriter) -> None:
        for count in writer.write():
            if stop.is_set():
                break
            advance(count)

    if workers <= 1:  # in the caller's thread, whose device and process group the values may need
        for writer in writers:
            finish(writer)
        return
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(threads // workers,))
    try:
        for finished in as_completed([pool.submit(finish, writer) for writer in writers]):
            finished.result()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # the workers' setting is also what later threads would start with


def _begins_with(path: Path, header: bytes) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        return file.read(len(header)) == header


def _header(specs: Iterable[TensorSpec], metadata: Mapping[str, str]) -> bytes:
    described: dict[str, object] = {"__metadata__": {**metadata, "format": "pt"}}
    start = 0
    for spec in specs:
        end = start + spec.nbytes
        described[spec.name] = {"dtype": DTYPES[spec.dtype][0], "shape": spec.shape, "data_offsets": (start, end)}
        start = end
    text = json.dumps(described, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _HEADER_ALIGNMENT)
    return len(text).to_bytes(8, "little") + text
