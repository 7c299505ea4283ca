"""Bring tensors that are views of files into memory, many at once, while the caller goes on.

Left to itself, a kernel would wait for one page fault after another, with the disk's queue nearly empty.
"""

import mmap
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import BinaryIO

import torch
from torch import Tensor

_READERS = 24  # one for each matrix of the experts that a token of V3 chooses
_PAGEMAP_ENTRY = 8  # bytes for each page; the top bit says that it is present


def read_ahead(tensors: Iterable[Tensor]) -> None:
    """Start reading those that are not in memory. One that is costs a microsecond or two."""
    readers, pagemap = _tools(os.getpid())
    for tensor in tensors:
        if tensor.is_cpu and not (pagemap and _is_present(tensor, pagemap)):
            readers.submit(_touch_every_page, tensor)


def _is_present(tensor: Tensor, pagemap: BinaryIO) -> bool:
    """The middle page stands for all: a tensor's pages are used together, so they are evicted together.

    `mincore` would not do. For a file that the user may not write, it reports every page as present.
    """
    page = (tensor.data_ptr() + tensor.nbytes // 2) // mmap.PAGESIZE
    return int.from_bytes(os.pread(pagemap.fileno(), _PAGEMAP_ENTRY, page * _PAGEMAP_ENTRY), "little") >> 63 == 1


def _touch_every_page(tensor: Tensor) -> None:
    tensor.detach().flatten().view(torch.uint8)[:: mmap.PAGESIZE].max()


@cache
def _tools(process: int) -> tuple[ThreadPoolExecutor, BinaryIO | None]:
    """For each process, since neither survives a fork. Only Linux has the page map."""
    path = "/proc/self/pagemap"
    pagemap = open(path, "rb", buffering=0) if os.access(path, os.R_OK) else None  # noqa: SIM115
    return ThreadPoolExecutor(_READERS, "read-ahead"), pagemap
