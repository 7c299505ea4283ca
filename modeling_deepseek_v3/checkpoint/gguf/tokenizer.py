"""A file's vocabulary as a byte-level BPE tokenizer."""

import json
from typing import Any, NamedTuple, Self

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ...errors import CheckpointError, UnsupportedError
from .container import Metadata
from .splitting import SPLITTING, Splitting

# By Transformers' name for a role, GGUF's.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
_ADDED = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)


class GgufTokenizer(NamedTuple):
    backend: Tokenizer
    settings: dict[str, Any]  # as a tokenizer_config.json

    @classmethod
    def read(cls, metadata: Metadata) -> Self:
        splitting = _splitting(metadata)
        tokens = metadata.get("tokenizer.ggml.tokens", list[str])
        types = metadata.get("tokenizer.ggml.token_type", list[int], None) or [TokenType.NORMAL] * len(tokens)
        if len(types) != len(tokens):
            raise CheckpointError(f"{metadata.path} has {len(tokens):,} tokens, but {len(types):,} token types")
        ids = _special_ids(metadata, len(tokens))
        while types and types[-1] == TokenType.UNUSED and len(types) - 1 not in ids.values():
            del tokens[-1], types[-1]  # they only pad the vocabulary to the embedding's rows

        backend = _byte_level_bpe(metadata, tokens, splitting)
        backend.add_tokens(
            [
                AddedToken(token, special=type != TokenType.USER_DEFINED, normalized=False)
                for token, type in zip(tokens, types, strict=True)
                if type in _ADDED
            ]
        )
        before, after = (
            [role] if metadata.get(f"tokenizer.ggml.add_{role}_token", bool, default) and role in ids else []
            for role, default in (("bos", splitting.adds_bos), ("eos", False))
        )
        backend.post_processor = _framing(before, after, {role: (tokens[id], id) for role, id in ids.items()})
        settings = {f"{role}_token": tokens[id] for role, id in ids.items()} | {
            "chat_template": _chat_template(metadata),
            "model_max_length": metadata.get(f"{metadata.architecture}.context_length", int, None),
            "clean_up_tokenization_spaces": False,
        }
        return cls(backend, {name: value for name, value in settings.items() if value is not None})

    def files(self) -> dict[str, str]:
        """The text of each file that `AutoTokenizer` needs."""
        settings = self.settings | {"tokenizer_class": "PreTrainedTokenizerFast"}
        return {"tokenizer.json": self.backend.to_str(), "tokenizer_config.json": json.dumps(settings, indent=2) + "\n"}


def _splitting(metadata: Metadata) -> Splitting:
    if (model := metadata.get("tokenizer.ggml.model", str, None)) != "gpt2":
        raise UnsupportedError(f"{metadata.path}: tokenizer.ggml.model is {model!r}, but only 'gpt2' (BPE) is read")
    if (name := metadata.get("tokenizer.ggml.pre", str, None)) not in SPLITTING:
        raise UnsupportedError(
            f"{metadata.path}: tokenizer.ggml.pre is {name!r}, a split pattern that is not known here. "
            "Load the tokenizer from the model's original repository"
        )
    return SPLITTING[name]


def _special_ids(metadata: Metadata, count: int) -> dict[str, int]:
    ids = {}
    for role, own in _ROLES.items():
        if (key := f"tokenizer.ggml.{own}_token_id") in metadata:
            ids[role] = metadata.get(key, int)
            if not 0 <= ids[role] < count:
                raise CheckpointError(f"{metadata.path}: {key} is {ids[role]}, but there are {count:,} tokens")
    return ids


def _byte_level_bpe(metadata: Metadata, tokens: list[str], splitting: Splitting) -> Tokenizer:
    merges = [merge.partition(" ")[::2] for merge in metadata.get("tokenizer.ggml.merges", list[str])]
    vocabulary = {token: id for id, token in enumerate(tokens)}
    for left, right in merges:
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise CheckpointError(f"{metadata.path}: the merge of {left!r} and {right!r} is outside the vocabulary")
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.prefers_whole_words))
    if splitting.composes:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    return backend


def _framing(before: list[str], after: list[str], special: dict[str, tuple[str, int]]) -> Any:
    """Puts the tokens of these roles around each text. It names them by role, since their text may be any."""
    first, second = ([f"{piece}:{type}" for piece in (*before, text, *after)] for type, text in enumerate(("$A", "$B")))
    tokens = [{"id": role, "tokens": [special[role][0]], "ids": [special[role][1]]} for role in before + after]
    return processors.TemplateProcessing(first, first + second, tokens)


def _chat_template(metadata: Metadata) -> str | list[dict[str, str]] | None:
    default = metadata.get("tokenizer.chat_template", str, None)
    names = metadata.get("tokenizer.chat_templates", list[str], [])
    if not names:
        return default
    templates = {"default": default} | {name: metadata.get(f"tokenizer.chat_template.{name}", str) for name in names}
    return [{"name": name, "template": template} for name, template in templates.items() if template]
