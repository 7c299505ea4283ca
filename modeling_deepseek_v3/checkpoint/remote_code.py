"""Keep a config's `auto_map` true. We never run the code that it names, but other readers of `kimi_k2` need it."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_imports

_IN_REPOSITORY = "--"  # as in "owner/name--module.Class"


def at_repository(auto_map: Mapping[str, str], repository: str) -> dict[str, str]:
    """The entries of a hub checkpoint, in the form that finds their code from any folder."""
    return {
        auto_class: entry if _IN_REPOSITORY in entry else f"{repository}{_IN_REPOSITORY}{entry}"
        for auto_class, entry in auto_map.items()
    }


def carry_over(auto_map: Mapping[str, str], source: Path | None, folder: Path) -> dict[str, str]:
    """Copy the code of each entry from `source` to `folder`. Returns the entries whose code can then be found."""
    kept = {}
    for auto_class, entry in auto_map.items():
        if _IN_REPOSITORY not in entry:
            files = _files_of(entry.rpartition(".")[0], source) if source else []
            if not files:
                continue
            for file in files:
                if file.parent.resolve() != folder.resolve():
                    shutil.copyfile(file, folder / file.name)
        kept[auto_class] = entry
    return kept


def _files_of(module: str, source: Path) -> list[Path]:
    """The module and what it imports from beside it, or nothing if one is absent. No other file is ever read."""
    modules = [module]
    for name in modules:  # grows as imports are found
        if not name.isidentifier() or not (source / f"{name}.py").is_file():
            return []
        modules += sorted(set(get_relative_imports(source / f"{name}.py")) - set(modules))
    return [source / f"{name}.py" for name in modules]
