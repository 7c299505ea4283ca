"""Writes one folder of samples. Run it with a released version, when that introduces a format version.

python tests/released/write.py tests/released/version-1
"""

import sys
from pathlib import Path

import torch
from modeling_deepseek_v3.conversion import convert
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, FineGrainedFP8Config

from modeling_deepseek_v3 import DeepseekV3Config, ExpertLoad, update_router_bias

IDS = torch.arange(2, 26).view(2, 12)
SHAPE = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "moe_intermediate_size": 8,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 8,
    "kv_lora_rank": 8,
    "qk_nope_head_dim": 4,
    "qk_rope_head_dim": 4,
    "v_head_dim": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "num_nextn_predict_layers": 0,
    "initializer_range": 0.3,
    "max_position_embeddings": 16,
    "pad_token_id": 0,
    "rope_scaling": {
        "type": "yarn",
        "factor": 2,
        "mscale": 1,
        "mscale_all_dim": 1,
        "original_max_position_embeddings": 8,
    },
}


def load(folder, loader=AutoModelForCausalLM, **options):
    return loader.from_pretrained(folder, dtype=torch.float32, **options)


def results(model):
    """The logits; and for a language model, the loss with that of its MTP layer."""
    if hasattr(model, "score"):
        return model(IDS).logits.flatten()
    output = model(IDS, labels=IDS, mtp_loss_weight=1.0)
    return torch.cat([output.logits.flatten(), output.mtp_loss[None]])


def main(out):
    torch.manual_seed(0)
    model, expected = AutoModelForCausalLM.from_config(DeepseekV3Config(**SHAPE), dtype=torch.bfloat16), {}
    model.add_mtp()
    model.save_pretrained(out / "bf16")
    quantized = AutoModelForCausalLM.from_pretrained(out / "bf16", quantization_config=FineGrainedFP8Config())
    quantized.save_pretrained(out / "fp8", max_shard_size="8KB")
    convert(out / "fp8", out / "two-ranks", to="bf16", model_parallel=2)
    load(out / "fp8", AutoModelForSequenceClassification, num_labels=3).save_pretrained(out / "classifier")

    for name, options in {"lora": {}, "dora": {"use_dora": True, "target_modules": ["o_proj"]}}.items():
        model = load(out / "fp8")
        model.load_mtp()
        model = get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, **options))
        with ExpertLoad(model, training_only=False) as counter:
            model(IDS)
            update_router_bias(model, counter.take(), speed=0.2)
        model.peft_config["default"].base_model_name_or_path = "fp8"
        model.save_pretrained(out / name, save_embedding_layers=False)
        (out / name / "README.md").unlink()
        expected[name] = results(model)
    model.merge_and_unload().save_pretrained(out / "merged")

    for name in ("bf16", "fp8", "merged"):
        model = load(out / name)
        model.load_mtp()
        expected[name] = results(model)
    expected["classifier"] = results(load(out / "classifier", AutoModelForSequenceClassification))
    save_file(expected, out / "results.safetensors")


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
