"""Tiny random sources, saved by stock Transformers."""

import torch
import transformers
from transformers import AutoModelForCausalLM

from tests.support import token_ids

# With two key heads the softmax scale changes by an irrational factor. The feed-forward is no multiple of 128.
LLAMA = {
    "model_type": "llama",
    "vocab_size": 211,
    "hidden_size": 96,
    "intermediate_size": 300,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
}
LONGER = {"rope_theta": 5e4, "factor": 4.0, "original_max_position_embeddings": 64}
IDS = token_ids(2, 40)


def write_source(folder, published_names=True, **fields):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**LLAMA | fields), dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    model.save_pretrained(folder, save_original_format=published_names)
    return folder


def logits(folder, dtype=torch.float32):
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)(IDS).logits
