"""What tile rules know of a card, and the one place where kernels are launched."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90
    processors: int
    shared_memory: int  # bytes that one program may use

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89


def gpu_of(x: Tensor) -> Gpu:
    return describe(x.device)


@cache
def describe(device: torch.device) -> Gpu:
    card: Any = torch.cuda.get_device_properties(device)
    return Gpu(10 * card.major + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, **constants: Any) -> None:
    """On the device of the first argument: by itself, Triton launches on the current one."""
    if all(grid):
        with torch.cuda.device(first.get_device()):
            kernel[grid](first, *arguments, enable_fp_fusion=True, **constants)


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def padded(count: int, least: int = 1) -> int:
    """The next power of two, as the sides of a tile must be."""
    return 1 << (max(count, least) - 1).bit_length()


def packed(x: Tensor) -> Tensor:
    """With a contiguous last axis. Kernels take the other strides as they are."""
    return x if x.stride(-1) == 1 else x.contiguous()
