"""Which module computes for a tensor. Each has the functions of `reference`, and calls it for what it cannot do."""

from types import ModuleType

import torch
from torch import Tensor

from . import kernels, reference, traced
from .derivatives import is_transformed
from .operands import FLOATS


def backend(x: Tensor, dtype: torch.dtype | None = None) -> ModuleType:
    """For results in the dtype of `x`, unless another is given."""
    if type(x) not in (Tensor, torch.nn.Parameter) or (dtype or x.dtype) not in FLOATS or is_transformed():
        return reference
    return traced if torch.compiler.is_compiling() else kernels.for_device(x.device)
