"""The `deepseek-v3` command. Each subcommand is also a function, imported on first use: `inspect` needs no PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .converting import convert
    from .inspecting import inspect
    from .output import finish
    from .upcycling import upcycle
    from .verifying import verify

__all__ = ["convert", "finish", "inspect", "upcycle", "verify"]
_MODULES = {
    "convert": "converting",
    "finish": "output",
    "inspect": "inspecting",
    "upcycle": "upcycling",
    "verify": "verifying",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
