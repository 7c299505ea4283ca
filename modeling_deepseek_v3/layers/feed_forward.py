"""The gated feed-forward of dense layers, shared experts and each routed expert."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from .. import ops
from .fusion import is_untouched, project, weight_of
from .linear import MakeLinear


class DeepseekV3MLP(nn.Module):
    def __init__(self, hidden_size: int, width: int, activation: str, linear: MakeLinear) -> None:
        super().__init__()
        self.gate_proj = linear(hidden_size, width)
        self.up_proj = linear(hidden_size, width)
        self.down_proj = linear(width, hidden_size)
        self.act_fn = F.silu if activation in ("silu", "swish") else ACT2FN[activation]

    def operand(self) -> ops.SwiGLU | None:
        """What `forward` computes, if one kernel can."""
        modules: dict[str, Any] = self._modules  # a decode step cannot afford nn.Module.__getattr__
        gate, up, down = weight_of(modules["gate_proj"]), weight_of(modules["up_proj"]), weight_of(modules["down_proj"])
        if gate is None or up is None or down is None or self.act_fn is not F.silu:
            return None
        return ops.SwiGLU(gate, up, down) if gate.bias is None and up.bias is None and down.bias is None else None

    def forward(self, x: Tensor) -> Tensor:
        if (weights := self.operand()) is not None:
            return ops.swiglu(x, weights)
        return project(self.down_proj, self.act_fn(project(self.gate_proj, x)) * project(self.up_proj, x))


def swiglu_of(module: nn.Module) -> ops.SwiGLU | None:
    """What the module computes, as it is at this moment, or None if only calling it can tell."""
    return module.operand() if type(module) is DeepseekV3MLP and is_untouched(module) else None
