"""DeepSeek-V3 for Transformers. Importing this package makes the Auto classes and `pipeline` use it."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import CheckpointError, ConfigError, DeepseekV3Error, PlacementError, UnsupportedError

if TYPE_CHECKING:
    from .training.callback import RecipeCallback

__all__ = [
    "CheckpointError",
    "ConfigError",
    "DeepseekV3Config",
    "DeepseekV3Error",
    "DeepseekV3ForCausalLM",
    "DeepseekV3ForSequenceClassification",
    "DeepseekV3Model",
    "DraftStatistics",
    "ExpertLoad",
    "Placement",
    "PlacementError",
    "RecipeCallback",
    "UnsupportedError",
    "plan_placement",
    "plot_expert_load",
    "update_router_bias",
]

# Our command lives in this package and loads no model. Importing Transformers would add seconds to `--help`.
if Path(sys.argv[0]).name not in ("deepseek-v3", "deepseek-v3.exe"):
    from .configuration import DeepseekV3Config
    from .generation.speculation import DraftStatistics
    from .modeling import DeepseekV3ForCausalLM, DeepseekV3ForSequenceClassification, DeepseekV3Model
    from .placement.plan import Placement
    from .placement.planner import plan_placement
    from .registration import register
    from .training.load import ExpertLoad, plot_expert_load, update_router_bias

    register()


def __getattr__(name: str) -> Any:
    if name != "RecipeCallback":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .training.callback import RecipeCallback  # its base class imports peft, which is slow

    return RecipeCallback
