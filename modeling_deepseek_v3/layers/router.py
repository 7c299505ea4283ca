"""The router of a mixture of experts."""

import torch
from torch import Tensor, nn

from .. import ops
from ..configuration import DeepseekV3Config
from .precision import KeepsPrecision


class DeepseekV3TopkRouter(KeepsPrecision):
    """The bias moves which experts are chosen, never their gates. It is a buffer: no optimizer touches it."""

    e_score_correction_bias: Tensor | None

    def __init__(self, config: DeepseekV3Config) -> None:
        super().__init__()
        architecture = config.architecture
        experts, grouped = architecture.n_routed_experts, architecture.topk_method != "greedy"
        self.routing = ops.Routing(
            top_k=architecture.num_experts_per_tok,
            groups=architecture.n_group if grouped else 1,
            top_groups=min(architecture.topk_group, architecture.n_group) if grouped else 1,
            group_rank=2 if architecture.topk_method == "noaux_tc" else 1,
            softmax=architecture.scoring_func == "softmax",
            normalize=architecture.norm_topk_prob,
            scaling=config.routed_scaling_factor,
        )
        self.weight = nn.Parameter(torch.empty(experts, config.hidden_size))
        bias = torch.zeros(experts, dtype=torch.float32) if architecture.has_router_bias else None
        self.register_buffer("e_score_correction_bias", bias)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits (T, E), chosen experts (T, K) and their gates (T, K)."""
        return ops.route(x, self.weight, self.e_score_correction_bias, self.routing)
