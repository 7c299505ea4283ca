"""Find and replace names of a library, whether it is imported before this package, after it, or never.

A path is "module:name" or "module:Class.name".
"""

import inspect
import re
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from typing import Any

Original = Callable[..., Any]


@cache
def exists(path: str) -> bool:
    """No class lists the attributes of its instances, so "module:function.name" asks if the function uses one."""
    try:
        owner, name = locate(path)
    except (ImportError, AttributeError):
        return False
    if inspect.isfunction(owner):
        code = inspect.unwrap(owner).__code__
        return name in code.co_names or name in code.co_consts
    return hasattr(owner, name)


def locate(path: str) -> tuple[Any, str]:
    """What holds the last name of the path, and that name."""
    owner, name = re.split(r"[:.](?=\w+$)", path)
    return resolve_name(owner), name


def wrap(path: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function, if it exists, by `wrapper(original, *args, **kwargs)`."""
    if not exists(path):
        return
    owner, name = locate(path)
    stored = inspect.getattr_static(owner, name)
    original = getattr(stored, "__func__", stored)

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, type(stored)(wrapped) if isinstance(stored, classmethod | staticmethod) else wrapped)
    if path == f"{original.__module__}:{name}":  # other modules of the library may have imported it already
        library = path.partition(".")[0]
        for other, module in list(sys.modules.items()):
            if other.startswith(f"{library}.") and vars(module).get(name) is original:
                setattr(module, name, wrapped)


def after_import(name: str, action: Callable[[], object]) -> None:
    """Run `action` as soon as the module `name` has been imported."""
    if name in sys.modules:
        action()
        return
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)
    _WATCHER.actions.setdefault(name, []).append(action)


class _Watcher(MetaPathFinder):
    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[], object]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.actions:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = partial(self._execute, spec.loader.exec_module)  # type: ignore[method-assign]
        return spec

    def _execute(self, exec_module: Callable[[Any], None], module: Any) -> None:
        exec_module(module)
        for action in self.actions.pop(module.__name__, ()):
            action()


_WATCHER = _Watcher()
