"""GGUF files of the architecture `deepseek2`, presented as a published checkpoint. Imports no PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ...errors import UnsupportedError
from ...formats.gguf import GgufScheme
from ..reading import StoredTensor
from .config import ARCHITECTURE, read_config
from .container import Metadata, read_parts
from .tensors import as_published


@dataclass(frozen=True)
class GgufModel:
    paths: list[Path]
    metadata: Metadata
    config: dict[str, Any]  # as a config.json
    tensors: dict[str, StoredTensor]
    scheme: GgufScheme

    @classmethod
    def read(cls, name: str, fetch: Callable[[str], Path] = Path) -> Self:
        """Reads headers only. `name` is that of any part, and `fetch` gives the path of each."""
        paths, metadata, stored = read_parts(name, fetch, require_family)
        config = read_config(metadata, stored)
        tensors, formats = as_published(stored, config)
        return cls(paths, metadata, config, tensors, GgufScheme(formats))


def require_family(metadata: Metadata) -> None:
    if (found := metadata.architecture) != ARCHITECTURE:
        raise UnsupportedError(f"{metadata.path} has the architecture {found!r}, not DeepSeek-V3's {ARCHITECTURE!r}")
