"""The router of a mixture of experts."""

import torch
from torch import Tensor, nn

from .. import ops
from ..configuration import DeepseekV3Config
from ..errors import ConfigError
from .precision import KeepsPrecision


class DeepseekV3TopkRouter(KeepsPrecision):
    """The bias moves which experts are chosen, never their gates. It is a buffer: no optimizer touches it."""

    e_score_correction_bias: Tensor | None

    def __init__(self, config: DeepseekV3Config) -> None:
        super().__init__()
        architecture = config.architecture
        self.num_experts, self.hidden_dim = architecture.n_routed_experts, architecture.hidden_size
        self.top_k = architecture.num_experts_per_tok
        self.num_group, self.topk_group = architecture.n_group, architecture.topk_group
        self.scoring_func, self.topk_method = architecture.scoring_func, architecture.topk_method
        self.norm_topk_prob = architecture.norm_topk_prob
        self.routed_scaling_factor = config.routed_scaling_factor
        self.weight = nn.Parameter(torch.empty(self.num_experts, self.hidden_dim))
        bias = torch.zeros(self.num_experts, dtype=torch.float32) if architecture.has_router_bias else None
        self.register_buffer("e_score_correction_bias", bias)

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits (T, E), gates (T, K) and the experts that they belong to (T, K)."""
        weight, bias = self.weight, self.e_score_correction_bias
        experts = weight.shape[0]
        if experts > self.num_experts:
            raise ConfigError(f"A router's weight has {experts} rows, but its num_experts is {self.num_experts}")
        if bias is not None and bias.shape != (experts,):
            raise ConfigError(f"A router's weight has {experts} rows, but its e_score_correction_bias has {len(bias)}")
        return ops.route(hidden_states.reshape(-1, hidden_states.shape[-1]), weight, bias, self._routing(experts))

    def _routing(self, experts: int) -> ops.Routing:
        """The settings as they are now. Kernels trust that they can be met."""
        is_grouped = self.topk_method != "greedy" and self.num_group not in (1, self.topk_group)
        groups, top_groups = (self.num_group, self.topk_group) if is_grouped else (1, 1)
        group_rank = 2 if is_grouped and self.topk_method == "noaux_tc" else 1
        size = experts // groups if 0 < top_groups <= groups and experts % groups == 0 else 0
        if size < group_rank or not 0 < self.top_k <= top_groups * size:
            raise ConfigError(
                f"A router cannot choose top_k={self.top_k} of {experts} experts "
                f"with num_group={self.num_group} and topk_group={self.topk_group}"
            )
        softmax, normalize = self.scoring_func == "softmax", bool(self.norm_topk_prob)
        return ops.Routing(self.top_k, groups, top_groups, group_rank, softmax, normalize, self.routed_scaling_factor)
