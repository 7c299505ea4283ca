import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support import TINY


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """TRL's trainers report their use to the hub, and peft looks there for a base model's config."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(TINY["vocab_size"])}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w1", eos_token="w0")
