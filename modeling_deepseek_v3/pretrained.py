"""What all the model classes share."""

import torch
from torch import nn
from transformers import initialization
from transformers.utils.output_capturing import OutputRecorder

from . import ops
from .configuration import DeepseekV3Config
from .distributed.mixin import DistributedMixin
from .layers.attention import DeepseekV3Attention
from .layers.decoder import DeepseekV3DecoderLayer
from .layers.linear import Linear
from .layers.router import DeepseekV3TopkRouter


class DeepseekV3PreTrainedModel(DistributedMixin):
    config: DeepseekV3Config
    config_class = DeepseekV3Config
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["DeepseekV3DecoderLayer"]
    _skip_keys_device_placement = ["cache", "past_key_values"]
    _supports_sdpa = True
    _can_compile_fullgraph = True
    _can_record_outputs = {
        "hidden_states": DeepseekV3DecoderLayer,
        "attentions": DeepseekV3Attention,
        "router_logits": OutputRecorder(DeepseekV3TopkRouter, index=0),
    }

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        std = self.config.initializer_range
        if isinstance(module, DeepseekV3TopkRouter):
            initialization.normal_(module.weight, std=std)
            if module.e_score_correction_bias is not None:
                initialization.zeros_(module.e_score_correction_bias)
        elif isinstance(module, Linear) and module.weight_scale_inv is not None:
            if not module.weight.is_meta:
                drawn = torch.randn(module.weight.shape, device=module.weight.device) * std
                module.set_weight(*ops.quantize(drawn, module.fp8.block, module.fp8.ue8m0), module.fp8)
        else:
            super()._init_weights(module)
