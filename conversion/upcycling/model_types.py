"""The model types that can be upcycled, and the settings of theirs that cannot."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from transformers import AutoConfig, PreTrainedConfig

from modeling_deepseek_v3.errors import ConfigError, UnsupportedError

from .feed_forward import EqualExperts, FeedForward, OneExpert, TrainedExperts
from .multipliers import Multipliers
from .recipe import Recipe


class _ModelType(NamedTuple):
    feed_forward: type[FeedForward]
    multipliers: Callable[[PreTrainedConfig], Multipliers] = lambda _: Multipliers()


_MODEL_TYPES = {
    "llama": _ModelType(EqualExperts),
    "mistral": _ModelType(EqualExperts),
    "granite": _ModelType(OneExpert, Multipliers.of_granite),
    "granitemoe": _ModelType(TrainedExperts, Multipliers.of_granite),
}
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def choose_recipe(fields: Mapping[str, Any], **options: int | None) -> Recipe:
    """For the source whose config.json holds `fields`. An option that is None was not given."""
    if (name := fields.get("model_type")) not in _MODEL_TYPES:
        raise UnsupportedError(f"model_type is {name!r}, but upcycling needs one of {', '.join(_MODEL_TYPES)}")
    feed_forward, multipliers = _MODEL_TYPES[fields["model_type"]]
    given = {option: value for option, value in options.items() if value is not None}
    for option, value in given.items():
        if option not in (field.name for field in dataclasses.fields(feed_forward)):
            raise ConfigError(f"{option} is {value}, but a {name} source decides its own layers and experts: omit it")
    config = AutoConfig.for_model(**fields)
    _refuse_inexact(config)
    if not hasattr(config, "head_dim"):  # Granite's configs leave it implied
        config.head_dim = config.hidden_size // config.num_attention_heads
    return Recipe(config, multipliers(config), feed_forward(config, **given))


def _refuse_inexact(config: PreTrainedConfig) -> None:
    for name in ("attention_bias", "mlp_bias", "rope_interleaved", "quantization_config"):
        if getattr(config, name, None):
            raise UnsupportedError(f"{name} is set, which upcycling cannot rewrite exactly")
    if (getattr(config, "sliding_window", None) or math.inf) < config.max_position_embeddings:
        raise UnsupportedError("sliding_window is set, and DeepSeek-V3 attends to the whole history")
    if not getattr(config, "is_causal", True):
        raise UnsupportedError("is_causal is false, and DeepSeek-V3 attends only to the history")
    if (rope_type := config.rope_parameters["rope_type"]) not in _FIXED_ROPE_TYPES:
        raise UnsupportedError(f"rope_type is {rope_type!r}, but upcycling needs {', '.join(_FIXED_ROPE_TYPES)}")
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        raise UnsupportedError("partial_rotary_factor is set, but upcycling needs whole heads to rotate")
