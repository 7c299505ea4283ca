"""A GGUF file as a command's source, and the files that a published checkpoint has in place of its keys."""

import json
import warnings
from pathlib import Path

from modeling_deepseek_v3.checkpoint.folder import matching
from modeling_deepseek_v3.checkpoint.gguf import GgufModel
from modeling_deepseek_v3.checkpoint.gguf.config import read_generation_config
from modeling_deepseek_v3.checkpoint.gguf.tokenizer import GgufTokenizer
from modeling_deepseek_v3.errors import CheckpointError, UnsupportedError

from .source import GENERATION_CONFIG, WEIGHT_FILES, locate


def open_gguf(source: str | Path) -> GgufModel | None:
    """From `FILE.gguf` or `HUB_ID:FILE.gguf`, which may name any part. None for any other source."""
    path = Path(source).expanduser()
    if path.suffix != ".gguf" or path.is_dir():
        return None
    repository, _, name = str(source).rpartition(":")
    if path.exists() or not repository:
        return GgufModel.read(str(path))
    return GgufModel.read(name, lambda part: locate(repository, [part]) / part)


def refuse_gguf_folder(folder: Path) -> None:
    """It may hold several models, so none is chosen."""
    if (files := matching(folder, ("*.gguf", "*/*.gguf"))) and not matching(folder, WEIGHT_FILES):
        raise CheckpointError(f"{folder} holds its weights as GGUF: name the file, such as {files[0]}")


def side_files(model: GgufModel, with_tokenizer: bool) -> dict[str, str]:
    """The text of each, by its name."""
    files = {GENERATION_CONFIG: json.dumps(read_generation_config(model.metadata), indent=2) + "\n"}
    try:
        return files | GgufTokenizer.read(model.metadata).files() if with_tokenizer else files
    except UnsupportedError as error:  # the weights are of use without it
        warnings.warn(f"no tokenizer is written. {error}", stacklevel=1)
        return files
