"""Workarounds for other libraries, one file per library."""

from functools import cache
from importlib import import_module

from . import trl
from .patching import after_import

# Each file's `patch` runs once this module of its library has been imported. They are slow to import, so we do not.
_TRIGGERS = {"peft": "peft", "trainer": "transformers.trainer", "transformers": "transformers"}


@cache
def install() -> None:
    trl.install()
    for file, trigger in _TRIGGERS.items():
        after_import(trigger, lambda file=file: import_module(f".{file}", __name__).patch())  # type: ignore[misc]
