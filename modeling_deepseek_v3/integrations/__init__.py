"""What we change in other libraries, and what we rely on beyond their public names. `table.py` lists all of it."""

from collections.abc import Callable
from functools import cache, partial, wraps
from importlib import import_module
from typing import Any

from ..errors import UnsupportedError
from .patching import after_import, exists, wrap
from .table import TABLE, TESTED, Patch


@cache
def install() -> None:
    """Apply each patch once its module is imported. peft, `Trainer` and TRL are slow to import, so we do not."""
    for feature, rows in TABLE.items():
        for row in rows:
            if isinstance(row, Patch):
                after_import(row.module, partial(wrap, row.path, partial(_gate, feature, row)))


def require(feature: str) -> None:
    """Refuse a feature of `TABLE` if an installed library lacks a name that its results depend on."""
    for row in TABLE[feature]:
        if not (row.optional or exists(row.path)):
            raise _refusal(feature, row.module, f"{row.path.replace(':', '.')} is missing")


def switching_adapters(method: Callable[..., None]) -> Callable[..., None]:
    """An override of `set_adapter` or its like, which also brings the adapter's router biases into force."""
    switch = "peft_biases.switch"
    return wraps(method)(lambda *args, **kwargs: _replacement("adapters", switch)(method, *args, **kwargs))


def _gate(feature: str, patch: Patch, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Every call of a patched function comes here. Nothing of ours is imported or run for another model."""
    if not (patch.only_for(*args, **kwargs) and all(map(exists, patch.needs))):
        return original(*args, **kwargs)
    if not patch.optional:
        require(feature)  # each hook checks for the others, since one that is missing cannot speak for itself
    return _replacement(feature, patch.replacement)(original, *args, **kwargs)


def _replacement(feature: str, name: str) -> Callable[..., Any]:
    file, function = name.split(".")
    try:
        return getattr(import_module(f".{file}", __name__), function)
    except ImportError as error:
        if str(error.name).partition(".")[0] not in TESTED:
            raise
        raise _refusal(feature, str(error.name), str(error)) from error


def _refusal(feature: str, module: str, cause: str) -> UnsupportedError:
    library = module.partition(".")[0]
    return UnsupportedError(
        f"DeepSeek-V3's support for {feature} does not work with {library} {import_module(library).__version__}: "
        f"{cause}. Install {library}=={TESTED[library]}, which is tested, or upgrade modeling-deepseek-v3"
    )
