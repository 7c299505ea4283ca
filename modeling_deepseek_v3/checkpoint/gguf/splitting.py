"""How each tokenizer cuts a text into words, by the name in `tokenizer.ggml.pre`. A file holds only that name."""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each cuts further what the one before it left
    prefers_whole_words: bool = False  # a word that is a token is taken as it is, whatever the merges would give
    composes: bool = False  # the text is brought to NFC first
    adds_bos: bool = False  # in a file that does not say


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_IDEOGRAPHS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# DeepSeek-V2's letters that have a case. Escapes keep an editor from normalizing them.
_CASED = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_V2 = (
    r"[\r\n]",
    rf"\s?[{_CASED}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _IDEOGRAPHS,
    _DIGIT,
)
_DEEPSEEK_V3 = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACE,
)


def _by_words(number: str) -> str:
    """GPT-4's pattern."""
    return "|".join([_SUFFIX, _LEAD + r"\p{L}+", number, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACE])


def _by_case(number: str, suffix: str = "", but: str = "", after_signs: str = r"\r\n/") -> str:
    """GPT-4o's, in which a capital starts a word."""
    upper, lower = (f"[{letters}\\p{{Lm}}\\p{{Lo}}\\p{{M}}{but}]" for letters in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = f"{_LEAD}{upper}*{lower}+{suffix}", f"{_LEAD}{upper}+{lower}*{suffix}"
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+" + f"[{after_signs}]*", _SPACE])


_KIMI = r"\p{Han}+|" + _by_case(_DIGITS, f"{_SUFFIX}?", but=r"&&[^\p{Han}]", after_signs=r"\r\n")
_ROWS = {
    "deepseek-v3 hunyuan-dense joyai-llm": Splitting(_DEEPSEEK_V3),
    "deepseek-llm": Splitting(_DEEPSEEK_V2),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _IDEOGRAPHS, _DIGIT)),
    "kimi-k2": Splitting((_KIMI,), prefers_whole_words=True),
    "glm4 glm5": Splitting((_by_words(_DIGITS),), prefers_whole_words=True),
    "llama-bpe llama3 llama-v3": Splitting((_by_words(_DIGITS),), prefers_whole_words=True, adds_bos=True),
    "dbrx smaug-bpe": Splitting((_by_words(_DIGITS),)),
    "qwen2 deepseek-r1-qwen": Splitting((_by_words(_DIGIT),), composes=True),
    "gpt-4o llama4 kanana2": Splitting((_by_case(_DIGITS, f"{_SUFFIX}?"),), prefers_whole_words=True),
    "tekken": Splitting((_by_case(_DIGIT),), prefers_whole_words=True, adds_bos=True),
    "gpt-2 phi-2 gigachat": Splitting((_GPT2,)),
    "smollm starcoder refact": Splitting((_DIGIT, _GPT2)),
}
SPLITTING = {name: splitting for names, splitting in _ROWS.items() for name in names.split()}
