"""DeepSeek-V3 for Transformers. Importing this package makes the Auto classes and `pipeline` use it."""

from typing import TYPE_CHECKING, Any

from .configuration import DeepseekV3Config
from .errors import CheckpointError, ConfigError, DeepseekV3Error, PlacementError, UnsupportedError
from .formats import Int4Config
from .generation.speculation import DraftStatistics
from .modeling import (
    DeepseekV3ForCausalLM,
    DeepseekV3ForSequenceClassification,
    DeepseekV3ForTokenClassification,
    DeepseekV3Model,
)
from .placement.plan import Placement
from .placement.planner import plan_placement
from .pretrained import DeepseekV3PreTrainedModel
from .registration import register
from .training.load import ExpertLoad, plot_expert_load, update_router_bias

if TYPE_CHECKING:
    from .training.callback import RecipeCallback

__all__ = [
    "CheckpointError",
    "ConfigError",
    "DeepseekV3Config",
    "DeepseekV3Error",
    "DeepseekV3ForCausalLM",
    "DeepseekV3ForSequenceClassification",
    "DeepseekV3ForTokenClassification",
    "DeepseekV3Model",
    "DeepseekV3PreTrainedModel",
    "DraftStatistics",
    "ExpertLoad",
    "Int4Config",
    "Placement",
    "PlacementError",
    "RecipeCallback",
    "UnsupportedError",
    "plan_placement",
    "plot_expert_load",
    "update_router_bias",
]

register()


def __getattr__(name: str) -> Any:
    if name != "RecipeCallback":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .training.callback import RecipeCallback  # its base class imports peft, which is slow

    return RecipeCallback
