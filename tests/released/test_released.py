"""What a released version saved opens whole, and computes what it did then. Version 1 is from commit e0ee3e6."""

from pathlib import Path

import pytest
import torch
from modeling_deepseek_v3.conversion import convert, verify
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.released.write import load, results
from tests.support import assert_close, assert_same_bits, read_tensors

pytestmark = pytest.mark.parametrize("samples", [Path(__file__).with_name("version-1")], ids=lambda path: path.name)


@torch.no_grad()
def assert_as_released(model, samples, name):
    assert_close(results(model), load_file(samples / "results.safetensors")[name], 1e-5)


@pytest.mark.parametrize("name", ["bf16", "fp8", "merged", "classifier"])
def test_a_checkpoint_computes_and_saves_as_it_did(samples, tmp_path, name):
    loader = AutoModelForSequenceClassification if name == "classifier" else AutoModelForCausalLM
    model = load(samples / name, loader)
    model.load_mtp()
    assert_as_released(model, samples, name)
    assert verify(samples / name).ok
    loader.from_pretrained(samples / name).save_pretrained(tmp_path)
    assert_same_bits(read_tensors(tmp_path), read_tensors(samples / name))


@pytest.mark.parametrize("name", ["lora", "dora"])
def test_an_adapter_with_moved_router_biases_computes_as_it_did(samples, name):
    model = load(samples / "fp8")
    model.load_mtp()
    assert_as_released(PeftModel.from_pretrained(model, samples / name), samples, name)


def test_the_inference_layout_converts_back(samples, tmp_path):
    joined, direct = convert(samples / "two-ranks", tmp_path / "a"), convert(samples / "fp8", tmp_path / "b", to="bf16")
    assert_same_bits(read_tensors(joined), read_tensors(direct))
