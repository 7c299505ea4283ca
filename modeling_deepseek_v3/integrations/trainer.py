"""What Transformers' `Trainer` must do differently for our model."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.trainer import CallbackHandler, Trainer

from ..configuration import DeepseekV3Config, KimiK2Config
from ..errors import UnsupportedError
from ..training.callback import RecipeCallback
from ..training.routing import find_trunk
from .patching import wrap


def patch() -> None:
    wrap(Trainer, "train", _refuse_full_training_of_fp8)
    wrap(CallbackHandler, "add_callback", _put_recipe_first)
    wrap(PreTrainedConfig, "from_json_file", _read_config_as_ours)


def _refuse_full_training_of_fp8(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """It would seem to work, while only the norms, routers and tables learned. Who froze anything else has chosen."""
    model = trainer.model
    frozen = {parameter.dtype for parameter in model.parameters() if not parameter.requires_grad}
    if frozen == {torch.float8_e4m3fn} and find_trunk(model) is not None:
        raise UnsupportedError(
            "FP8 weights cannot be trained: add a LoRA adapter, or load the model with "
            "quantization_config=FineGrainedFP8Config(dequantize=True)"
        )
    return original(trainer, *args, **kwargs)


def _put_recipe_first(original: Callable[..., None], handler: Any, callback: Any) -> None:
    """TensorBoard's callback and its like come before a user's, and would miss what the recipe adds to a log."""
    original(handler, callback)
    if isinstance(handler.callbacks[-1], RecipeCallback):
        handler.callbacks.insert(0, handler.callbacks.pop())


def _read_config_as_ours(original: Callable[..., Any], cls: type, json_file: str | Path) -> Any:
    """Resuming reads config.json into the base class, which fails on YaRN under its published names."""
    if cls is PreTrainedConfig:
        model_type = json.loads(Path(json_file).read_bytes()).get("model_type")
        cls = {config.model_type: config for config in (DeepseekV3Config, KimiK2Config)}.get(model_type, cls)
    return original(cls, json_file)
