"""Keep a config's `auto_map` true. We never run the code that it names, but other readers of `kimi_k2` need it."""

import shutil
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

AutoMap = Mapping[str, str | list[str | None]]  # a tokenizer's entry names a slow and a fast class

_IN_REPOSITORY = "--"  # as in "owner/name--module.Class"


def at_repository(auto_map: AutoMap, repository: str) -> AutoMap:
    """The entries of a hub checkpoint, in the form that finds their code from any folder."""

    def qualified(entry: Any) -> Any:
        if isinstance(entry, list):
            return list(map(qualified, entry))
        return entry if entry is None or _IN_REPOSITORY in entry else f"{repository}{_IN_REPOSITORY}{entry}"

    return {auto_class: qualified(entry) for auto_class, entry in auto_map.items()}


def carry_over(auto_map: AutoMap, source: Path | None, folder: Path) -> AutoMap:
    """Copy the code of each entry from `source` to `folder`. Returns the entries whose code can then be found."""
    kept = {}
    for auto_class, entry in auto_map.items():
        local = [name for name in ([entry] if isinstance(entry, str) else entry) if name and _IN_REPOSITORY not in name]
        modules = [name.rpartition(".")[0] for name in local]
        # `register_for_auto_class` has put its code into the folder already.
        code = [_files_of(module, folder) or _files_of(module, source or folder) for module in modules]
        if all(code):
            for file in chain(*code):
                if file.parent.resolve() != folder.resolve():
                    shutil.copyfile(file, folder / file.name)
            kept[auto_class] = entry
    return kept


def _files_of(module: str, source: Path) -> list[Path]:
    """The module and what it imports from beside it, or nothing if one is absent. No other file is ever read."""
    from transformers.dynamic_module_utils import get_relative_imports  # slow, and seldom needed by the command

    modules = [module]
    for name in modules:  # grows as imports are found
        if not name.isidentifier() or not (source / f"{name}.py").is_file():
            return []
        modules += sorted(set(get_relative_imports(source / f"{name}.py")) - set(modules))
    return [source / f"{name}.py" for name in modules]
