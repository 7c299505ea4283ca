"""What users do with any Transformers model."""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, DynamicCache, TextIteratorStreamer, pipeline

from modeling_deepseek_v3 import DeepseekV3Config, DeepseekV3ForCausalLM
from modeling_deepseek_v3.formats import BlockFp8
from tests.support import TINY, assert_close, token_ids, write_checkpoint

IDS = token_ids(2, 24)


@torch.no_grad()
def decode(model):
    """Logits of a prompt and of one cached step."""
    cache = DynamicCache()
    return torch.cat([model(ids, cache=cache).logits for ids in (IDS[:, :-1], IDS[:, -1:])], 1)


def test_the_cache_holds_only_the_latent_and_the_rotary_key(model):
    for layer in model(IDS).cache.layers:
        assert (layer.keys.shape, layer.values.shape) == ((2, 1, 24, 144), (2, 1, 24, 16))


@torch.no_grad()
def test_a_decode_step_never_expands_the_history(model):
    cache = model(token_ids(1, 300)).cache
    model(IDS[:1, :1], cache=cache)
    with torch.profiler.profile(profile_memory=True) as profile:
        model(IDS[:1, :1], cache=cache)
    expanded_bytes = 300 * 4 * (32 + 48) * 4
    assert max(event.self_cpu_memory_usage for event in profile.events()) < expanded_bytes


def scaled(output):
    """A change that no later norm or top-k undoes."""
    if isinstance(output, torch.Tensor):
        return output * torch.linspace(0.2, 2, output.shape[-1]) if output.is_floating_point() else output
    return tuple(None if part is None else scaled(part) for part in output)


def test_a_hook_on_any_module_is_honoured(model):
    plain = decode(model)
    # Of the layers, a dense one and an MoE one; of the experts, the first.
    skipped = re.compile(r"|model|model\.layers|model\.layers\.2.*|.*\.experts\.[1-9].*")
    for name in [name for name, _ in model.named_modules() if not skipped.fullmatch(name)]:
        with model.get_submodule(name).register_forward_hook(lambda _, __, output: scaled(output)):
            hooked = decode(model)
            # A hook on every module rules out every fused path.
            with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
                assert_close(hooked, decode(model))
        assert (hooked - plain).abs().max() > 1e-3, f"the hook on {name} changed nothing"
    assert torch.equal(decode(model), plain)


@pytest.mark.parametrize("fp8", [True, False])
def test_a_model_built_from_a_config_is_initialized(fp8):
    config = DeepseekV3Config(
        **TINY, initializer_range=0.05, quantization_config=BlockFp8().to_entry() if fp8 else None
    )
    model = DeepseekV3ForCausalLM(config)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            matrix = module(torch.eye(module.in_features))
            assert matrix.std().item() == pytest.approx(0.05, rel=0.05), name
    assert model.model.layers[1].mlp.gate.weight.std().item() == pytest.approx(0.05, rel=0.15)
    assert model(IDS).logits.isfinite().all()


@pytest.fixture
def chat_folder(tmp_path):
    """With a byte-level tokenizer that claims to be Llama's, as DeepSeek's does."""
    vocabulary = {
        token: index for index, token in enumerate(["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())])
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(["<s>", "</s>"])
    folder = tmp_path / "chat"
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}"
    settings = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    return folder


@pytest.mark.parametrize("model_type", ["deepseek_v3", "kimi_k2"])
def test_spaces_survive_pipeline_and_a_chat_prompt_has_one_bos(chat_folder, tmp_path, model_type):
    write_checkpoint(chat_folder, vocab_size=258, model_type=model_type)
    pipeline("text-generation", str(chat_folder)).save_pretrained(tmp_path / "saved")
    text = "two  words and é"
    for folder in (chat_folder, tmp_path / "saved"):
        generator = pipeline("text-generation", str(folder))
        assert type(generator.model) is DeepseekV3ForCausalLM
        (answer,) = generator([{"role": "user", "content": text}], max_new_tokens=1, return_tensors=True)
        assert generator.tokenizer.decode(answer["generated_token_ids"][:-1]) == f"<s>{text}"


def test_streaming_gives_the_text_that_generate_returns(chat_folder):
    generator = pipeline("text-generation", str(write_checkpoint(chat_folder, vocab_size=258)))
    streamer = TextIteratorStreamer(generator.tokenizer)
    letters = generator.tokenizer.encode("abc def")[1:]
    ids = generator.model.generate(
        torch.tensor([letters]), max_new_tokens=8, streamer=streamer, prefix_allowed_tokens_fn=lambda *_: letters
    )
    assert ids.shape == (1, 15)
    assert "".join(streamer) == generator.tokenizer.decode(ids[0])


def test_the_chat_example_takes_any_checkpoint(chat_folder, monkeypatch, capsys):
    examples = Path(__file__).parents[2] / "examples"
    monkeypatch.syspath_prepend(examples)
    write_checkpoint(chat_folder, vocab_size=258)
    monkeypatch.setattr("sys.argv", ["chat.py", str(chat_folder), "--max-new-tokens", "5"])
    runpy.run_path(str(examples / "chat.py"), run_name="__main__")
    assert re.search(r"\n5 tokens on .* tokens a second\n$", capsys.readouterr().out)


def test_resized_embeddings_keep_the_old_logits(fp8_folder, model):
    resized = AutoModelForCausalLM.from_pretrained(fp8_folder, dtype=torch.float32)
    resized.resize_token_embeddings(pad_to_multiple_of=64, mean_resizing=False)
    logits = decode(resized)
    assert logits.shape[-1] == 256
    assert_close(logits[..., :211], decode(model), 1e-5)
