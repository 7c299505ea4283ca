"""Safetensors shards, read as headers and as zero-copy maps.

The safetensors library validates each file. The header is then read here, because the library does not tell where a
tensor lies in its file, which read-ahead and streaming need.
"""

import json
import mmap
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import SafetensorError, safe_open

from .tensors import DTYPES
from .validation import Problem, refuse

if TYPE_CHECKING:
    import torch

_DTYPE_NAMES = {code: name for name, (code, _) in DTYPES.items()}
_LINUX_MAP_NORESERVE = 0x4000


class Shard:
    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def memory(self) -> mmap.mmap:
        """A copy-on-write map: training may change a tensor, and the file never changes."""
        with self.path.open("rb") as file:
            if sys.platform == "linux":  # which otherwise refuses a private map larger than RAM
                return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _LINUX_MAP_NORESERVE)
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


class StoredTensor(NamedTuple):
    shard: Shard
    offset: int
    nbytes: int
    shape: tuple[int, ...]
    dtype: str

    def rows(self, start: int, stop: int) -> "StoredTensor":
        row_bytes, count = self.nbytes // self.shape[0], stop - start
        offset = self.offset + start * row_bytes
        return self._replace(offset=offset, nbytes=count * row_bytes, shape=(count, *self.shape[1:]))

    def map(self) -> "torch.Tensor":
        """The tensor as a view of its file. Nothing is read until it is used."""
        import torch

        dtype = getattr(torch, self.dtype)
        count = self.nbytes // dtype.itemsize
        return torch.frombuffer(self.shard.memory, dtype=dtype, count=count, offset=self.offset).view(self.shape)


def map_together(tensors: Sequence[Any]) -> Iterator["torch.Tensor"]:
    """Small tensors that are about to be read. Asked for one at a time, 45,000 of them would each wait for the disk."""
    for tensor in tensors:
        if isinstance(tensor, StoredTensor) and hasattr(mmap, "MADV_WILLNEED"):
            before = tensor.offset % mmap.PAGESIZE
            tensor.shard.memory.madvise(mmap.MADV_WILLNEED, tensor.offset - before, before + tensor.nbytes)
    return (tensor.map() for tensor in tensors)


def read_shards(paths: Iterable[str | Path], source: object) -> dict[str, StoredTensor]:
    """Refuses a shard that is absent or damaged, or that repeats a tensor."""
    broken: list[Problem] = []
    tensors = read_sound_shards(paths, broken)
    refuse(broken, source)
    return tensors


def read_sound_shards(paths: Iterable[str | Path], broken: list[Problem]) -> dict[str, StoredTensor]:
    """The tensors that can be read. Adds to `broken` what is wrong with any shard."""
    tensors: dict[str, StoredTensor] = {}
    for path in map(Path, paths):
        try:
            found = _read_header(path)
        except FileNotFoundError:
            broken.append(Problem("shard", path.name, "is missing"))
        except (SafetensorError, OSError) as error:
            broken.append(Problem("shard", path.name, f"is truncated or damaged: {error}"))
        else:
            for name in sorted(found.keys() & tensors.keys()):
                broken.append(Problem("shard", path.name, f"repeats {name} from {tensors[name].shard.path.name}"))
            tensors |= found
    return tensors


def _read_header(path: Path) -> dict[str, StoredTensor]:
    with safe_open(path, framework="numpy"), path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
    header.pop("__metadata__", None)
    shard, tensors = Shard(path), {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        dtype = _DTYPE_NAMES.get(entry["dtype"], entry["dtype"])
        tensors[name] = StoredTensor(shard, 8 + header_size + start, end - start, tuple(entry["shape"]), dtype)
    return tensors
