"""The mixture of experts."""

from torch import Tensor, nn

from .. import ops
from ..configuration import DeepseekV3Config
from ..errors import ConfigError, UnsupportedError
from ..ops.derivatives import is_transformed
from .experts import Experts
from .feed_forward import DeepseekV3MLP
from .linear import projection_maker
from .router import DeepseekV3TopkRouter


class DeepseekV3MoE(nn.Module):
    """Every token goes through the shared experts, and through the few routed ones that it chooses."""

    def __init__(self, config: DeepseekV3Config) -> None:
        super().__init__()
        hidden_size, width, activation = config.hidden_size, config.moe_intermediate_size, config.hidden_act
        linear, shared = projection_maker(config), config.n_shared_experts
        self.gate = DeepseekV3TopkRouter(config)
        self.experts = Experts(
            DeepseekV3MLP(hidden_size, width, activation, linear) for _ in range(config.n_routed_experts)
        )
        self.shared_experts = DeepseekV3MLP(hidden_size, shared * width, activation, linear) if shared else None

    def forward(self, hidden_states: Tensor) -> Tensor:
        tokens = hidden_states.flatten(0, -2)
        gates, indices = self._choose(hidden_states)
        output = self.experts(tokens, indices, gates)
        if self.shared_experts is not None:
            output = ops.add(output, self.shared_experts(tokens))
        return output.view_as(hidden_states)

    def _choose(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        logits, gates, indices = self.gate(hidden_states)
        if logits.shape[-1] > len(self.experts):  # else a token would silently go without the missing ones
            raise ConfigError(f"A router scores {logits.shape[-1]} experts, but its layer holds {len(self.experts)}")
        if is_transformed():
            try:
                indices.tolist()
            except RuntimeError as error:
                raise UnsupportedError("vmap cannot map over tokens that choose their experts: use a loop") from error
        return gates, indices
