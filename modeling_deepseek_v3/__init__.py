"""DeepSeek-V3 for Transformers. Importing this package makes the Auto classes and `pipeline` use it."""

import sys
from pathlib import Path

from .errors import CheckpointError, ConfigError, DeepseekV3Error, PlacementError, UnsupportedError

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
    from .training.callback import RecipeCallback
    from .training.load import ExpertLoad, plot_expert_load, update_router_bias

    register()
