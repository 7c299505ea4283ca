"""The ways in which a source's feed-forward becomes a mixture of experts."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from modeling_deepseek_v3.errors import require
from modeling_deepseek_v3.formats import BlockFp8
from modeling_deepseek_v3.formats.base import Shape

_EXPERTS_PER_TOKEN = 2
_EXPERT_SHARE = 1 / 8  # of a feed-forward's neurons, before rounding up to whole FP8 blocks

_ROUTER = "block_sparse_moe.router.layer.weight"
_GATE_AND_UP = "block_sparse_moe.input_linear.weight"
_DOWN = "block_sparse_moe.output_linear.weight"
# Transformers renames the published tensors as it loads them, and can save them under either name.
OTHER_NAMES = {
    _ROUTER: "block_sparse_moe.router.weight",
    _GATE_AND_UP: "block_sparse_moe.experts.gate_up_proj",
    _DOWN: "block_sparse_moe.experts.down_proj",
}


@dataclass(frozen=True)
class FeedForward(ABC):
    """A subclass's further fields are the options of `upcycle` that it takes."""

    config: PreTrainedConfig

    def source_shapes(self) -> dict[str, Shape]:
        hidden, width = self.config.hidden_size, self.config.intermediate_size
        return {
            "mlp.gate_proj.weight": (width, hidden),
            "mlp.up_proj.weight": (width, hidden),
            "mlp.down_proj.weight": (hidden, width),
        }

    @abstractmethod
    def fields(self) -> dict[str, Any]:
        """Those of the result's config that describe its experts."""

    @abstractmethod
    def rewrite(self, part: str, layer: Mapping[str, Tensor], index: int) -> Tensor:
        """The tensor `mlp.<part>` of the result's layer `index`."""


@dataclass(frozen=True)
class EqualExperts(FeedForward):
    """The shared experts take most neurons, and each routed one takes the rest. Any choice of them is the same."""

    experts: int = 8
    dense_layers: int = 1

    def __post_init__(self) -> None:
        layers = self.config.num_hidden_layers
        require(self.experts >= _EXPERTS_PER_TOKEN, "experts", self.experts, f"at least {_EXPERTS_PER_TOKEN}")
        require(0 <= self.dense_layers <= layers, "dense_layers", self.dense_layers, f"from 0 to {layers}")

    @property
    def _width(self) -> int:
        block = BlockFp8().tile[0]
        return math.ceil(self.config.intermediate_size * _EXPERT_SHARE / block) * block

    @property
    def _shared_experts(self) -> int:
        return math.ceil(self.config.intermediate_size / self._width) - 1

    def fields(self) -> dict[str, Any]:
        return {
            "first_k_dense_replace": self.dense_layers,
            "moe_intermediate_size": self._width,
            "n_shared_experts": self._shared_experts,
            "n_routed_experts": self.experts,
            "num_experts_per_tok": _EXPERTS_PER_TOKEN,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
        }

    def rewrite(self, part: str, layer: Mapping[str, Tensor], index: int) -> Tensor:
        match part.split("."):
            case ["gate", "weight"]:
                hidden = self.config.hidden_size
                return torch.randn(self.experts, hidden, generator=_seeded(index)) * hidden**-0.5
            case ["gate", _]:
                return torch.zeros(self.experts)
            case ["shared_experts" | "experts", *expert, projection, "weight"]:
                matrix = layer[f"mlp.{projection}.weight"]
                neurons = matrix.T if projection == "down_proj" else matrix
                neurons = self._share_of(neurons, int(expert[0]) if expert else None)
                return neurons.T if projection == "down_proj" else neurons
        return layer[f"mlp.{part}"]

    def _share_of(self, neurons: Tensor, expert: int | None) -> Tensor:
        """Each routed expert holds its rows in an order of its own."""
        shared = self._shared_experts * self._width
        if expert is None:
            return neurons[:shared]
        rest = F.pad(neurons[shared:], (0, 0, 0, shared + self._width - len(neurons)))
        return rest[torch.randperm(self._width, generator=_seeded(expert))]


class TrainedExperts(FeedForward):
    """Granite's router and stacked experts, copied."""

    def source_shapes(self) -> dict[str, Shape]:
        experts, hidden, width = self.config.num_local_experts, self.config.hidden_size, self.config.intermediate_size
        return {_ROUTER: (experts, hidden), _GATE_AND_UP: (experts, 2 * width, hidden), _DOWN: (experts, hidden, width)}

    def fields(self) -> dict[str, Any]:
        return _all_routed(self.config, self.config.num_local_experts, self.config.num_experts_per_tok)

    def rewrite(self, part: str, layer: Mapping[str, Tensor], index: int) -> Tensor:
        if part == "gate.weight":
            return layer[_ROUTER]
        _, expert, projection, _ = part.split(".")
        gate, up = layer[_GATE_AND_UP].chunk(2, dim=1)
        return {"gate_proj": gate, "up_proj": up, "down_proj": layer[_DOWN]}[projection][int(expert)]


class OneExpert(FeedForward):
    """Dense Granite's whole feed-forward, routed: a dense layer or a shared expert has no place for a multiplier."""

    def fields(self) -> dict[str, Any]:
        return _all_routed(self.config, experts=1, per_token=1)

    def rewrite(self, part: str, layer: Mapping[str, Tensor], index: int) -> Tensor:
        if part == "gate.weight":
            return torch.zeros(1, self.config.hidden_size)
        return layer[f"mlp.{part.removeprefix('experts.0.')}"]


def _all_routed(config: PreTrainedConfig, experts: int, per_token: int) -> dict[str, Any]:
    return {
        "first_k_dense_replace": 0,
        "moe_intermediate_size": config.intermediate_size,
        "n_shared_experts": 0,
        "n_routed_experts": experts,
        "num_experts_per_tok": per_token,
        # Normalized over the chosen experts, a softmax of all logits is Granite's softmax of the chosen ones.
        "scoring_func": "softmax",
        "topk_method": "greedy",
    }


def _seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
