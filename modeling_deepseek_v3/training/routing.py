"""What the routers did with a batch, and which of its tokens count."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import UnsupportedError
from ..layers.mask import positions_and_mask
from ..layers.moe import DeepseekV3MoE
from ..layers.rotary import DeepseekV3RotaryEmbedding

PADDING = -1


def find_trunk(model: nn.Module) -> Any:
    """The module that holds our layers, under any head and any wrapper. None in any other model."""
    holders = (
        module for module in model.modules() if isinstance(module._modules.get("rotary_emb"), DeepseekV3RotaryEmbedding)
    )
    return next(holders, None)


def trunk_of(model: nn.Module) -> Any:
    if (trunk := find_trunk(model)) is None:
        raise UnsupportedError(
            f"This {type(model).__name__} is not ours: import modeling_deepseek_v3 before loading it"
        )
    return trunk


def routers(trunk: Any) -> dict[int, Any]:
    """The router of each mixture of experts, MTP's included, by the index of its layer. peft may have wrapped it."""
    mixtures = {index: getattr(layer, "mlp", None) for index, layer in enumerate(trunk.layers)}
    return {index: mixture.gate for index, mixture in mixtures.items() if isinstance(mixture, DeepseekV3MoE)}


def watch_routers(trunk: nn.Module, observe: Callable[[int, Tensor, Tensor], None]) -> ExitStack:
    """Until the result is closed, each router's call is followed by `observe(layer, logits, chosen experts)`."""
    hooks = ExitStack()
    for layer, router in routers(trunk).items():
        hook = router.register_forward_hook(lambda _, __, output, layer=layer: observe(layer, output[0], output[2]))
        hooks.callback(hook.remove)
    return hooks


def sequence_ids(tokens: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None) -> Tensor:
    """(B, Q): a number below B × Q that the tokens of one sequence share, or PADDING. A row may pack several."""
    batch, length = tokens.shape[:2]
    ids = torch.arange(batch, device=tokens.device)[:, None].expand(-1, length) * length
    if attention_mask is not None and attention_mask.ndim == 2:
        return ids.masked_fill(attention_mask[:, -length:].to(ids.device) == 0, PADDING)
    _, mask = positions_and_mask(ids[..., None], None, position_ids, None, {})
    return ids if mask.start is None else ids + mask.start


def ahead(values: Tensor, steps: int, fill: int) -> Tensor:
    """(B, Q): at each position, the value so many positions later."""
    return F.pad(values, (0, steps), value=fill)[:, steps:]


def lasting(sequences: Tensor, steps: int) -> Tensor:
    """`sequences`, with PADDING also where the sequence ends within so many steps."""
    return sequences.masked_fill(ahead(sequences, steps, PADDING) != sequences, PADDING)


def routed_sequences(trunk: Any, layer: int, sequences: Tensor) -> Tensor:
    """(T,): `sequences` as this layer sees them. The MTP layer at depth k has no input for the last k tokens."""
    return lasting(sequences, max(0, layer + 1 - trunk.config.num_hidden_layers)).flatten()
