import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.support import TINY, token_ids, write_checkpoint


def _make_predictable(tensors):
    """Each layer adds little to the token's embedding, and MTP reads mostly that: some drafts are right, not all."""
    mtp = f"model.layers.{TINY['num_hidden_layers']}."
    for name in tensors:
        if name.endswith(("o_proj.weight_scale_inv", "down_proj.weight_scale_inv")):
            tensors[name] = tensors[name] * 0.12
    identity = torch.eye(TINY["hidden_size"], 2 * TINY["hidden_size"], dtype=torch.bfloat16)
    tensors[mtp + "eh_proj.weight"] = identity + 0.05 * tensors[mtp + "eh_proj.weight"]
    tensors[mtp + "enorm.weight"] = torch.ones_like(tensors[mtp + "enorm.weight"])
    copies = {"embed_tokens": "model.embed_tokens", "shared_head.head": "lm_head", "shared_head.norm": "model.norm"}
    for own, trunks in copies.items():
        tensors[f"{mtp}{own}.weight"] = tensors[f"{trunks}.weight"].clone()


@pytest.fixture(scope="session")
def predictable_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("predictable"), edit=_make_predictable)


@pytest.fixture
def predictable(predictable_folder):
    return AutoModelForCausalLM.from_pretrained(predictable_folder, dtype=torch.float32)


@pytest.fixture
def padded():
    """Three prompts of 9, 5 and 2 tokens, padded on the left."""
    mask = (torch.arange(9) >= torch.tensor([[0], [4], [7]])).long()
    return {"input_ids": token_ids(3, 9).where(mask.bool(), TINY["pad_token_id"]), "attention_mask": mask}


@pytest.fixture
def tokenizer():
    vocabulary = {f"w{index}": index for index in range(1, TINY["vocab_size"])} | {
        "abcdef": 0
    }  # stop_strings probes it
    words = Tokenizer(models.WordLevel(vocabulary, "abcdef"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w1", padding_side="left")
