"""The file that `from_pretrained(source, gguf_file=...)` means, in a folder or on the hub."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from ...errors import CheckpointError
from ..hub import hub_arguments
from . import GgufModel
from .container import Metadata, part_names


def find_model(source: Any, arguments: Mapping[str, Any]) -> GgufModel:
    """Fetches every part."""
    return GgufModel.read(str(arguments["gguf_file"]), _fetcher(source, arguments))


def find_metadata(source: Any, arguments: Mapping[str, Any]) -> Metadata:
    """Fetches the first part only."""
    return Metadata(_fetcher(source, arguments)(part_names(str(arguments["gguf_file"]))[0]))


def _fetcher(source: Any, arguments: Mapping[str, Any]) -> Callable[[str], Path]:
    hub = hub_arguments(arguments)
    if source is not None and Path(source).is_dir():
        folder = Path(source, hub.get("subfolder") or "")
        if (folder / arguments["gguf_file"]).exists() or not Path(arguments["gguf_file"]).is_file():
            return folder.joinpath
    if source is None or Path(arguments["gguf_file"]).is_file():  # as in Transformers, it may be a path of its own
        return Path

    def download(name: str) -> Path:
        try:
            return Path(cached_file(source, name, **hub))
        except OSError as error:
            raise CheckpointError(f"{source}: {name} cannot be fetched: {error}") from error

    return download
