"""RMS normalization."""

import torch
from torch import Tensor, nn

from .. import ops
from .fusion import is_untouched


class DeepseekV3RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.variance_epsilon = eps

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.variance_epsilon)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.variance_epsilon}"


def add_and_normalize(norm: nn.Module, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """The sum, and `norm` of it."""
    if type(norm) is DeepseekV3RMSNorm and is_untouched(norm):
        return ops.add_rms_norm(x, residual, norm.weight, norm.variance_epsilon)
    total = x + residual.to(x.device)
    return total, norm(total)
