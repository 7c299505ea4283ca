"""Change a library once it is imported, whether that happens before or after this package, or never."""

import sys
from collections.abc import Callable
from functools import wraps
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from typing import Any


def after_import(name: str, action: Callable[[], object]) -> None:
    """Run `action` as soon as the module `name` has been imported."""
    if name in sys.modules:
        action()
        return
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)
    _WATCHER.actions.setdefault(name, []).append(action)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function of a module or class by `wrapper(original, *args, **kwargs)`."""
    stored = vars(owner).get(name)
    original = stored.__func__ if isinstance(stored, classmethod) else getattr(owner, name)

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, classmethod(wrapped) if isinstance(stored, classmethod) else wrapped)


class _Watcher(MetaPathFinder):
    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[], object]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.actions:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, exec_module: Callable[[Any], None], module: Any) -> None:
        exec_module(module)
        for action in self.actions.pop(module.__name__, ()):
            action()


_WATCHER = _Watcher()
