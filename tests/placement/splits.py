"""Device maps for the tiny checkpoint."""

import torch
from transformers import AutoModelForCausalLM

from tests.support import token_ids

IDS = token_ids(2, 12)
EXPERTS = "model.layers.1.mlp.experts"
GPU = [torch.device("cuda", index) for index in range(3)]
CPU = torch.device("cpu")

ON_DISK = {"": "cpu", EXPERTS: "disk"}
EVERYWHERE = {"": 0, f"{EXPERTS}.1": 1, f"{EXPERTS}.2": 2, f"{EXPERTS}.3": "cpu", f"{EXPERTS}.4": "disk"}
SPLITS = {
    "one GPU": {"device_map": 1},
    "balanced": {"device_map": "auto"},
    "low_0": {"device_map": "balanced_low_0"},
    "sequential": {"device_map": "sequential", "max_memory": {0: "2MB", 1: "2MB", 2: "2MB"}, "context": 64},
    "spilled": {"device_map": "auto", "max_memory": {0: "2.6MB", "cpu": "0.8MB"}, "context": 64},
    "trunk spilled": {"device_map": "auto", "max_memory": {0: "1.2MB", "cpu": "0.9MB"}, "context": 64},
    "single experts": {"device_map": EVERYWHERE},
    "layers": {"device_map": {"": 0, "model.layers.0": 2, "model.layers.1": "disk", "model.norm": 1, "lm_head": 2}},
    "embedding on the CPU": {"device_map": {"": 1, "model.embed_tokens": "cpu"}},
    "inside layers": {
        "device_map": {
            "": 0,
            "model.layers.0.self_attn.kv_b_proj": 1,
            "model.layers.0.mlp.up_proj": "cpu",
            "model.layers.1.post_attention_layernorm": 2,
            "model.layers.1.mlp.gate.weight": 1,
            f"{EXPERTS}.0.down_proj": 2,
            f"{EXPERTS}.5.gate_proj": "disk",
            "model.layers.2.self_attn": 1,
            "model.layers.2.mlp": 2,
            "model.layers.2.mlp.shared_experts": "cpu",
        }
    },
}


def load(folder, auto=AutoModelForCausalLM, **arguments):
    return auto.from_pretrained(folder, **{"dtype": torch.float32} | arguments)


@torch.no_grad()
def logits(model, ids=IDS, **arguments):
    return model(ids.to(model.device), **arguments).logits.cpu()
