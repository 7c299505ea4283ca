"""Adapters that change the function, and an oracle for them that runs none of our training code."""

import copy
import zlib

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from modeling_deepseek_v3.layers.linear import Linear
from tests.support import dequantized

PROJECTIONS = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def adapted(model, name="default", spread=0.05, **settings):
    """The model with one more adapter, whose values depend only on their names."""
    config = LoraConfig(**{"r": 4, "task_type": "CAUSAL_LM"} | settings)
    if isinstance(model, PeftModel):
        model.add_adapter(name, config)
    else:
        model = get_peft_model(model, config, name)
    for key, parameter in model.named_parameters():
        if f".{name}" in key:
            noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(zlib.crc32(key.encode())))
            if "lora_A" in key:
                parameter.data = noise * parameter.shape[1] ** -0.5
            elif "lora_B" in key or "lora_embedding" in key:
                parameter.data = noise * spread
            else:
                parameter.data += noise * spread * parameter.std()
    return model


def adapted_modules(model):
    modules = model.get_base_model().model.named_modules()
    return [name for name, module in modules if isinstance(module, BaseTunerLayer)]


def on_plain_modules(model):
    """An FP32 copy whose projections are `nn.Linear`, so that peft's own layers adapt them and each one is called."""
    plain = copy.deepcopy(model).float()
    for name, module in list(plain.model.named_modules()):
        if isinstance(module, Linear):
            replacement = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
            replacement.load_state_dict(dequantized(module.state_dict()), assign=True)
            plain.model.set_submodule(name, replacement)
    return plain


@torch.no_grad()
def logits(model, ids):
    return model.eval()(ids).logits


def gradients(model, ids):
    """Those that are not all zeros, after one step with seeded dropout."""
    torch.manual_seed(0)
    model.zero_grad()
    model.train()(ids, labels=ids).loss.backward()
    found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None and x.grad.any()}
    assert found
    return found
