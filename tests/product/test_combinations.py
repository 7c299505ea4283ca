"""Each pair of features, and all at once, against stock decoding each prompt alone with the adapter merged by hand."""

import shutil
from itertools import combinations

import peft
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from tests.support import assert_close, dequantized, read_tensors, stock_model, token_ids

FEATURES = ("split", "adapter", "mtp", "static", "padded", "reloaded")
SPLIT = {"": "cpu", "model.layers.1.mlp.experts": "disk", "model.layers.2.mlp.experts.3": "disk"}
TARGETS = ["q_b_proj", "kv_b_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
NEW_TOKENS = 14  # enough for the last steps to be replayed


def load(folder, features):
    device_map = SPLIT if "split" in features else None
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map=device_map)


def with_adapter(model):
    torch.manual_seed(0)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, lora_alpha=2, target_modules=TARGETS, init_lora_weights=False)
    )


def oracle(folder, adapted, scratch):
    if adapted is None:
        return stock_model(folder)
    tensors = dequantized(read_tensors(folder))
    for name, module in adapted.get_base_model().named_modules():
        if hasattr(module, "lora_A"):
            tensors[f"{name}.weight"] += module.lora_B["default"].weight.data @ module.lora_A["default"].weight.data / 2
    scratch.mkdir()
    save_file(tensors, scratch / "model.safetensors")
    shutil.copy(folder / "config.json", scratch)
    return stock_model(scratch)


@pytest.mark.parametrize("features", [*combinations(FEATURES, 2), FEATURES], ids="+".join)
@pytest.mark.parametrize("weights", ["fp8_folder", "bf16_folder"])
def test_features_work_together(weights, features, request, tmp_path):
    folder = request.getfixturevalue(weights)
    model = load(folder, features)
    if "reloaded" in features:
        model.save_pretrained(tmp_path / "base")
    if "adapter" in features:
        model = with_adapter(model).eval()
    stock = oracle(folder, model if "adapter" in features else None, tmp_path / "merged")
    if "reloaded" in features:
        saved, model = model, load(tmp_path / "base", features)
        if "adapter" in features:
            saved.save_pretrained(tmp_path / "adapter")
            model = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")

    prompts = [token_ids(1, length, length) for length in ((9, 4) if "padded" in features else (9,))]
    ids = torch.cat([F.pad(prompt, (9 - prompt.shape[1], 0), value=1) for prompt in prompts])
    options = {"use_mtp": True, "num_mtp_drafts": 2} if "mtp" in features else {}
    options |= {"cache_implementation": "static"} if "static" in features else {}
    output = model.generate(
        input_ids=ids, attention_mask=ids != 1, max_new_tokens=NEW_TOKENS, output_logits=True,
        return_dict_in_generate=True, **options,
    )  # fmt: skip

    for row, prompt in enumerate(prompts):
        whole = torch.cat([prompt[0], output.sequences[row, 9:-1]])[None]
        assert_close(torch.stack(output.logits)[:, row], stock(whole).logits[0, -NEW_TOKENS:])
