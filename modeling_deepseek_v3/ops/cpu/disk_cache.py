"""Numba's disk cache, made optional and checked: Numba itself needs a folder, and runs whatever code it finds there."""

import hashlib
import logging
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

from .target import FEATURES

# Numba watches only the file that defines a cached function. It also numbers the builds of one function, and two
# processes may take the same number for different builds. So a name carries all that its code depends on.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_BUILD = sys.version, numba.__version__, numba.config.CPU_NAME, sorted(FEATURES)


def unique_name(stem: str, constants: dict[str, Any]) -> str:
    return f"{stem}_{hashlib.sha256(_SOURCES + repr((_BUILD, constants)).encode()).hexdigest()[:16]}"


def compile_cached(function: Callable[..., None], signature: Any) -> Any:
    """A C callback of a function whose `__qualname__` is a `unique_name`."""
    try:
        folder, name = Path(FunctionCache(function).cache_path), function.__qualname__
        seal, pattern = folder / f"{name}.sha256", f"*.{name}-*.nb[ic]"
        if not seal.exists() or seal.read_bytes() != _checksum(folder, pattern):
            for path in folder.glob(pattern):
                path.unlink(missing_ok=True)
            _announce()
        compiled = numba.cfunc(signature, cache=True)(function)
        if not compiled.cache_hits:
            seal.write_bytes(_checksum(folder, pattern))
    except (OSError, RuntimeError):  # the latter is Numba's when no folder can be written
        _announce()
        return numba.cfunc(signature)(function)
    return compiled


@cache
def _announce() -> None:
    logging.getLogger(__name__).warning("Compiling DeepSeek-V3's CPU kernels, which takes a few seconds the first time")


def _checksum(folder: Path, pattern: str) -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob(pattern)))).digest()
