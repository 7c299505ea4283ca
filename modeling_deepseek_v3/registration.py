"""Make Transformers' Auto classes choose our model."""

from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from . import integrations
from .integrations.ours import CONFIGS
from .modeling import (
    DeepseekV3ForCausalLM,
    DeepseekV3ForSequenceClassification,
    DeepseekV3ForTokenClassification,
    DeepseekV3Model,
)


def register() -> None:
    integrations.install()
    for config in CONFIGS.values():
        AutoConfig.register(config.model_type, config, exist_ok=True)
        AutoModel.register(config, DeepseekV3Model, exist_ok=True)
        AutoModelForCausalLM.register(config, DeepseekV3ForCausalLM, exist_ok=True)
        AutoModelForSequenceClassification.register(config, DeepseekV3ForSequenceClassification, exist_ok=True)
        AutoModelForTokenClassification.register(config, DeepseekV3ForTokenClassification, exist_ok=True)
