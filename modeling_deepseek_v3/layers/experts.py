"""The routed experts of one layer."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from .feed_forward import swiglu_of


class Experts(nn.ModuleList):
    """Each expert is a module of its own, so that device maps, adapters and hooks can name it."""

    def forward(self, x: Tensor, indices: Tensor, gates: Tensor) -> Tensor:
        """One fused call for the experts that a kernel can stand in for, and a call of each other one."""
        modules: dict[str, Any] = self._modules
        fused, called = {}, {}
        for index in self._candidates(indices):
            expert = modules[str(index)]
            if (weights := swiglu_of(expert)) is not None:
                fused[index] = weights
            else:
                called[index] = expert
        output = ops.experts(x, indices, gates, fused) if fused else torch.zeros_like(x)
        if called:
            rest = ops.reference.mix(x, indices, gates, called, lambda index, rows: called[index](rows))
            output = (output + rest).to(x.dtype)
        return output

    def _candidates(self, indices: Tensor) -> Iterable[int]:
        """The chosen experts where the host can see them for free; elsewhere, all."""
        if indices.is_cpu and not torch.compiler.is_compiling():
            return sorted(set(indices.flatten().tolist()))
        return range(len(self))
