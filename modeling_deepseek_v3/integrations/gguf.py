"""Replacements for the functions of Transformers that read a GGUF file, whose architecture they do not know."""

from typing import Any

from transformers import PreTrainedTokenizerFast

from ..checkpoint.gguf.finding import find_metadata, find_model
from ..checkpoint.gguf.tokenizer import GgufTokenizer
from ..checkpoint.hub import HUB_ARGUMENTS
from .patching import Original

# They say where the file is and who asks for it, and nothing about the result.
_SPENT = (*HUB_ARGUMENTS, "trust_remote_code", "_from_auto", "_from_pipeline")
_SPENT_BY_TOKENIZER = (*_SPENT, "gguf_file", "code_revision", "config", "use_fast", "_commit_hash")


def config_fields(original: Original, cls: type, pretrained_model_name_or_path: Any, **arguments: Any) -> Any:
    """`gguf_file` stays among the unused arguments, which the Auto classes pass on to the model."""
    return find_model(pretrained_model_name_or_path, arguments).config, _without(_SPENT, arguments)


def tokenizer(original: Original, cls: type, pretrained_model_name_or_path: Any, *inputs: Any, **arguments: Any) -> Any:
    backend, settings = GgufTokenizer.read(find_metadata(pretrained_model_name_or_path, arguments).checked())
    settings |= _without(_SPENT_BY_TOKENIZER, arguments)
    if settings.keys() & {"add_bos_token", "add_eos_token"}:  # given one, Transformers takes the other for false
        framed = backend.encode("").tokens
        settings.setdefault("add_bos_token", framed[:1] == [settings.get("bos_token")])
        settings.setdefault("add_eos_token", framed[-1:] == [settings.get("eos_token")])
    loaded = PreTrainedTokenizerFast(*inputs, tokenizer_object=backend, **settings)
    loaded.name_or_path = str(pretrained_model_name_or_path)  # given earlier, it would be looked up on the hub
    return loaded


def _without(names: tuple[str, ...], arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in names}
