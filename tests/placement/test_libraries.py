"""peft, Trainer and pipeline on a split model; other quantizers beside our device maps."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    modeling_utils,
    pipeline,
)

from modeling_deepseek_v3.errors import PlacementError
from tests.placement.splits import EVERYWHERE, EXPERTS, IDS, ON_DISK, SPLITS, load, logits
from tests.support import TINY, assert_close

TARGETS = ["kv_b_proj", "gate_proj", "up_proj", "down_proj"]


def adapted(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=2, target_modules=TARGETS, init_lora_weights=False))


def gradients(model):
    ids = IDS[:1, :3].to(model.device)  # too few tokens to reach every expert
    model.train()(input_ids=ids, labels=ids).loss.backward()
    return torch.cat([tensor.grad.flatten().cpu() for tensor in model.parameters() if tensor.grad is not None])


@pytest.fixture(scope="module")
def adapter(fp8_folder, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("adapter"), adapted(load(fp8_folder))
    model.save_pretrained(folder)
    return folder, logits(model)


@pytest.fixture(scope="module")
def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(TINY["vocab_size"])}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w1")


@pytest.mark.parametrize("split", ["single experts", "layers", "embedding on the CPU", "inside layers"])
def test_lora_gradients_equal_the_whole_models(fp8_folder, model, gpus, split):
    assert_close(gradients(adapted(load(fp8_folder, **SPLITS[split]))), gradients(adapted(model)), 1e-5)


def test_full_gradients_on_disk_equal_the_whole_models(bf16_folder):
    placed = AutoModelForCausalLM.from_pretrained(bf16_folder, device_map=ON_DISK)
    assert torch.equal(gradients(placed), gradients(AutoModelForCausalLM.from_pretrained(bf16_folder)))


@pytest.mark.parametrize("split", ["single experts", "inside layers"])
@pytest.mark.parametrize("way", ["PeftModel", "load_adapter", "from_pretrained"])
def test_a_loaded_adapter_joins_its_modules(fp8_folder, adapter, gpus, split, way):
    folder, expected = adapter
    placed = load(fp8_folder, **SPLITS[split])
    before = placed.placement().experts(1)
    if way == "PeftModel":
        placed = PeftModel.from_pretrained(placed, folder)
    elif way == "load_adapter":
        placed.load_adapter(folder)
    else:
        placed = load(folder, **SPLITS[split])
    assert_close(logits(placed), expected, 1e-5)
    assert placed.placement().experts(1) == before


def test_trainer_trains_experts_on_disk_and_leaves_the_files_alone(bf16_folder, tmp_path):
    files = {path: path.read_bytes() for path in bf16_folder.iterdir()}
    placed = AutoModelForCausalLM.from_pretrained(bf16_folder, device_map=ON_DISK)
    weight = placed.get_submodule(f"{EXPERTS}.0.up_proj").weight
    before = weight.detach().clone()
    arguments = TrainingArguments(tmp_path, max_steps=1, learning_rate=0.01, save_strategy="no", use_cpu=True)
    Trainer(placed, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in IDS]).train()
    assert not torch.equal(weight, before)
    assert placed.placement().experts(1) == {"disk": list(range(8))}
    assert files == {path: path.read_bytes() for path in files}


def test_pipeline_takes_a_map_and_keeps_it(fp8_folder, tokenizer, gpus):
    def text(**arguments):
        pipe = pipeline("text-generation", str(fp8_folder), tokenizer=tokenizer, dtype=torch.float32, **arguments)
        return pipe("w5 w6 w7", max_new_tokens=3, do_sample=False), list(pipe.model.placement().usage)

    expected, _ = text(device="cpu")
    assert text(device_map=EVERYWHERE) == (expected, [0, 1, 2, "cpu", "disk"])
    assert text(device_map="disk") == (expected, ["disk"])
    assert text(device="cuda:1") == (expected, [1])


@pytest.mark.parametrize("device_map", [{"model": "cpu"}, "nowhere"])
def test_pipeline_does_not_answer_a_bad_map_with_the_stock_class(fp8_folder, tokenizer, device_map):
    with pytest.raises(PlacementError):
        pipeline("text-generation", str(fp8_folder), tokenizer=tokenizer, device_map=device_map)


def test_another_quantizer_gets_the_map(bf16_folder, monkeypatch):
    maps = []
    monkeypatch.setattr(modeling_utils, "_get_device_map", lambda _, given, *__: maps.append(given) or {"": "cpu"})
    quantized = load(bf16_folder, quantization_config=BitsAndBytesConfig(load_in_4bit=True), device_map="sequential")
    assert type(quantized.get_submodule(f"{EXPERTS}.0.up_proj")).__name__ == "Linear4bit"
    assert maps == ["sequential"]
