"""A file alone gives the original tokens, and a `pipeline`."""

import random

import pytest
import regex
import torch
from tokenizers import Regex, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast, pipeline

from modeling_deepseek_v3 import CheckpointError, DeepseekV3ForCausalLM, UnsupportedError
from modeling_deepseek_v3.checkpoint.gguf.splitting import SPLITTING
from tests.gguf_files.writing import BOS, END_OF_TURN, EOS, TEXT, original_tokenizer, stock_on

QUICK = {"types": ("Q8_0",), "mtp": False}
CHAT = [{"role": "user", "content": "the cats"}]


def tokenizer_of(file, **options):
    return AutoTokenizer.from_pretrained(file.folder, gguf_file=file.name, **options)


def test_tokens_equal_the_original_tokenizers_also_after_saving(file, tmp_path):
    text, original = f"<user>{TEXT}<|im_end|> é🙂 [PAD310]", original_tokenizer()
    tokenizer_of(file).save_pretrained(tmp_path)
    for tokenizer in (tokenizer_of(file), AutoTokenizer.from_pretrained(tmp_path)):
        ids = tokenizer.encode(text)
        assert ids == [BOS, *original.encode(text).ids]
        assert tokenizer.decode(ids, skip_special_tokens=True) == text.replace("<|im_end|>", "")
        assert (len(tokenizer), tokenizer.eos_token_id) == (original.get_vocab_size(), EOS)


@pytest.mark.parametrize(
    ("keys", "options", "expected"),
    [
        ({"add_bos_token": None}, {}, []),
        ({"add_bos_token": None, "pre": "llama-bpe"}, {}, [BOS]),
        ({"add_eos_token": True}, {}, [BOS, EOS]),
        ({"add_eos_token": True}, {"add_bos_token": False}, [EOS]),
    ],
)
def test_the_tokens_around_a_text(write, keys, options, expected):
    file = write(**QUICK, keys={f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert tokenizer_of(file, **options).encode("") == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("deepseek-v3", "It|'s| |123|4| HelloWorld|你好|é|.x|\n\n"),
        ("deepseek-llm", "It|'|s| |1|2|3|4| HelloWorld|你好|é|.|x|\n|\n"),
        ("glm4", "It|'s| |123|4| HelloWorld你好é|.x|\n\n"),
        ("kimi-k2", "It's| |123|4| Hello|World|你好|é|.x|\n\n"),
        ("gpt-4o", "It's| |123|4| Hello|World你好é|.x|\n\n"),
        ("tekken", "It|'s| |1|2|3|4| Hello|World你好é|.x|\n\n"),
        ("qwen2", "It|'s| |1|2|3|4| HelloWorld你好é|.x|\n\n"),
        ("gpt-2", "It|'s| 1234| HelloWorld你好é|.|x|\n\n"),
    ],
)
def test_each_pattern_cuts_as_its_original(name, expected):
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITTING[name].patterns]
    words = pre_tokenizers.Sequence(splits).pre_tokenize_str(expected.replace("|", ""))
    assert "|".join(word for word, _ in words) == expected


# As llama.cpp's llama-vocab.cpp has the first two, and Moonshot's tokenization_kimi.py the last.
KIMI_CLASSES = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_WORDS = [
    r"[^\r\n\p{L}\p{N}]?" + letters.format(*KIMI_CLASSES) + "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    for letters in ("{}*{}+", "{}+{}*")
]
PUBLISHED = {
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
        r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ],
    "glm4": [
        r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ],
    "kimi-k2": [
        "|".join([r"[\p{Han}]+", *KIMI_WORDS, r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"])
    ],
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_pattern_cuts_random_text_as_the_published_one_does_in_another_engine(name):
    pieces = [*map(chr, range(32, 127)), *" \n\r\t" * 8, "'s", "'LL", "'re", "'T", "'ve", "'m", "'d", "2024", "Word"]
    # The ends of each range, and letters, marks, numbers, signs and spaces of each kind.
    pieces += "\u4dff\u4e00\u9fa5\u9fa6\u303f\u3040\u309f\u30a0\u30ff\u3100\u3005\u3007\u3002\U00020000你好かカ한"
    pieces += "\xe9\xc9\u01c5\u02b0\u0301\u0639\u0663\xbd\u20ac\U0001f642\xa0\u3000\u2028\u200d"
    text = "".join(random.Random(0).choices(pieces, k=50_000))
    expected = [text]
    for pattern in PUBLISHED[name]:
        cut = regex.compile(f"({pattern})", regex.V1).split
        expected = [word for piece in expected for word in cut(piece) if word]
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITTING[name].patterns]
    assert [word for word, _ in pre_tokenizers.Sequence(splits).pre_tokenize_str(text)] == expected


@pytest.mark.parametrize(
    ("key", "value", "error", "named"),
    [
        ("pre", "new-one", UnsupportedError, "new-one"),
        ("model", "llama", UnsupportedError, "'llama'"),
        ("merges", ["no such"], CheckpointError, "'no' and 'such'"),
        ("padding_token_id", 999, CheckpointError, "padding_token_id is 999"),
    ],
)
def test_a_tokenizer_that_would_be_wrong_is_refused(write, key, value, error, named):
    with pytest.raises(error, match=named):
        tokenizer_of(write(**QUICK, keys={f"tokenizer.ggml.{key}": value}))


def test_named_templates_and_sampling_settings(write):
    keys = {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "tools"}
    file = write(**QUICK, keys=keys | {"general.sampling.temp": 0.6, "general.sampling.top_p": 0.95})
    tokenizer, config = tokenizer_of(file), file.load().generation_config
    assert tokenizer.apply_chat_template(CHAT, chat_template="tool_use", tokenize=False) == "tools"
    assert tokenizer.apply_chat_template(CHAT, tokenize=False).endswith("the cats<|im_end|>")
    assert (config.do_sample, config.temperature, config.top_p) == (True, 0.6, 0.95)
    assert config.eos_token_id == [EOS, END_OF_TURN]


def test_a_pipeline_chats(file):
    chat = pipeline("text-generation", str(file.folder), dtype=torch.float32, model_kwargs={"gguf_file": file.name})
    prompt = torch.tensor([original_tokenizer().encode("<begin: of text><user>the cats<|im_end|>").ids])
    expected = stock_on(file.published).generate(prompt, max_new_tokens=4, eos_token_id=[EOS, END_OF_TURN])
    (result,) = chat(CHAT, max_new_tokens=4, do_sample=False, return_tensors=True)
    assert type(chat.model) is DeepseekV3ForCausalLM
    assert result["generated_token_ids"] == expected[0].tolist()


def test_a_tokenizer_class_splits_as_the_auto_class_does(write):
    file = write(**QUICK, keys={"tokenizer.ggml.pre": "deepseek-v3"})
    direct = PreTrainedTokenizerFast.from_pretrained(file.folder, gguf_file=file.name)
    assert direct.backend_tokenizer.to_str() == tokenizer_of(file).backend_tokenizer.to_str()
