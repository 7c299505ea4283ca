"""Granite's four multipliers, in the terms of a model that has none."""

import math
from typing import NamedTuple, Self

from transformers import PreTrainedConfig

from modeling_deepseek_v3.errors import UnsupportedError

_FIELDS = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")


class Multipliers(NamedTuple):
    """The result holds the residual stream without `embedding_multiplier`, which only the norms' epsilon can tell."""

    epsilon: float = 1.0  # of the norms that read the stream
    branch: float = 1.0  # of all that attention and the feed-forward add to the stream
    scores: float = 1.0  # of attention, beyond the usual head_dim ** -0.5
    logits: float = 1.0

    @classmethod
    def of_granite(cls, config: PreTrainedConfig) -> Self:
        embedding, residual, attention, divisor = (_positive(config, name) for name in _FIELDS)
        return cls(embedding**-2, residual / embedding, attention * config.head_dim**0.5, 1 / divisor)


def _positive(config: PreTrainedConfig, name: str) -> float:
    if (value := getattr(config, name)) is None or not 0 < value < math.inf:
        raise UnsupportedError(f"{name} is {value!r}, but upcycling needs a positive number")
    return value
