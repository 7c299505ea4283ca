"""Replacements for functions of Transformers."""

import json
import traceback
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from ..errors import UnsupportedError
from ..layers.linear import packed_keys
from .ours import CONFIGS, model_type_in
from .patching import Original

_PACKAGE = __name__.partition(".")[0]


def config_class(original: Original, mapping: Any, model_type: str) -> type:
    return transformers.DeepseekV3Config if is_building_another_model() else original(mapping, model_type)


def model_class(original: Original, mapping: Any, config: type) -> type:
    return original(mapping, transformers.DeepseekV3Config if is_building_another_model() else config)


def is_building_another_model() -> bool:
    """Whether an Auto class is asked for a part of a model or config that is not ours, such as Kimi-K2.5's.

    Stock's loader will fill that part, so it must be stock's. The Auto classes are not told who asks: only the call
    stack knows. A part that comes from a `from_pretrained` of its own is filled by its own loader.
    """
    for frame, _ in traceback.walk_stack(None):
        code = frame.f_code
        if code.co_name == "from_pretrained":
            return False
        if code.co_name == "__init__" and code.co_argcount:
            built = frame.f_locals.get(code.co_varnames[0])
            if isinstance(built, PreTrainedModel | PreTrainedConfig):
                return not any(base.__module__.partition(".")[0] == _PACKAGE for base in type(built).__mro__)
    return False


def read(original: Original, cls: type, json_file: str | Path) -> dict[str, Any]:
    """Windows editors start a file with a byte-order mark. Transformers rejects it, or silently goes without it."""
    try:
        return original(cls, json_file)
    except json.JSONDecodeError:
        return json.loads(Path(json_file).read_text("utf-8-sig"))


def config_as_ours(original: Original, cls: type, json_file: str | Path) -> PreTrainedConfig:
    """Resuming reads config.json into the base class, which fails on YaRN under its published names."""
    return original(CONFIGS.get(model_type_in(json_file), cls) if cls is PreTrainedConfig else cls, json_file)


def train(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    from ..training.callback import RecipeCallback  # its base class imports peft

    # It would seem to work, while only the norms, routers and tables learned. Who froze anything else has chosen.
    packed = {module.weight for module in trainer.model.modules() if packed_keys(module)}
    if packed and all(parameter.requires_grad or parameter in packed for parameter in trainer.model.parameters()):
        raise UnsupportedError(
            "Quantized weights cannot be trained: add a LoRA adapter, or load the model with "
            "quantization_config=FineGrainedFP8Config(dequantize=True)"
        )
    # TensorBoard's callback and its like come before a user's, and would miss what the recipe adds to a log.
    trainer.callback_handler.callbacks.sort(key=lambda callback: not isinstance(callback, RecipeCallback))
    return original(trainer, *args, **kwargs)
