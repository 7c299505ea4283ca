"""The mixture of experts."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..configuration import DeepseekV3Config
from .experts import Experts
from .feed_forward import FeedForward
from .linear import projection_maker
from .router import Router


class MixtureOfExperts(nn.Module):
    """Every token goes through the shared experts, and through the few routed ones that it chooses."""

    def __init__(self, config: DeepseekV3Config) -> None:
        super().__init__()
        hidden_size, width, activation = config.hidden_size, config.moe_intermediate_size, config.hidden_act
        linear, shared = projection_maker(config), config.n_shared_experts
        self.gate = Router(config)
        self.experts = Experts(
            FeedForward(hidden_size, width, activation, linear) for _ in range(config.n_routed_experts)
        )
        self.shared_experts = FeedForward(hidden_size, shared * width, activation, linear) if shared else None

    def forward(self, hidden_states: Tensor) -> Tensor:
        tokens = hidden_states.flatten(0, -2)
        _, indices, gates = self.gate(tokens)
        output = self.experts(tokens, indices, gates)
        if torch.is_grad_enabled() and dist.is_available() and dist.is_initialized():
            output = self._with_idle_experts(output, indices)
        if self.shared_experts is not None:
            output = output + self.shared_experts(tokens)
        return output.view_as(hidden_states)

    def _with_idle_experts(self, output: Tensor, indices: Tensor) -> Tensor:
        """DDP and FSDP2 need a gradient for the same parameters on every rank, whichever experts its tokens chose."""
        chosen = set(indices.unique().tolist())
        idle = (expert for index, expert in enumerate(self.experts) if index not in chosen)
        trained = [parameter for expert in idle for parameter in expert.parameters() if parameter.requires_grad]
        return _ZeroGradients.apply(output, *trained) if trained else output


class _ZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *map(torch.zeros_like, ctx.parameters)
