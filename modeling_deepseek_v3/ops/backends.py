"""Which module computes for a tensor. Each has the functions of `reference`, and calls it for what it cannot do."""

from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from . import reference

_KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def backend(x: Tensor) -> ModuleType:
    if type(x) not in (Tensor, torch.nn.Parameter) or x.dtype not in _KERNEL_DTYPES or torch.compiler.is_compiling():
        return reference
    return _kernels("cpu") if x.is_cpu else reference


@cache
def _kernels(name: str) -> ModuleType:
    """Imported on first use: Numba and Triton are slow to import, and a machine needs only one."""
    return import_module(f".{name}", __package__)
