"""The one way that files enter a checkpoint's folder, so that no stop can leave a mixture of old and new.

1. The new files are written and synced in a scratch folder. Until then, the old checkpoint is untouched.
2. A journal lists what goes and what comes. While it exists, our readers refuse the folder and `finish` completes it.
3. The old weights go, their index first. The new ones come, their index last. So no other reader loads a mixture.
"""

import contextlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from glob import escape
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from tqdm import tqdm as terminal_bar

from ..errors import CheckpointError, DeepseekV3Error
from ..units import format_bytes
from .shards import Entry, ShardWriter, write_shards

ADAPTER_CONFIG = "adapter_config.json"
SCRATCH = ".unfinished"  # inside the folder, so that it is on the same disk even where the folder is a mount point
PROGRESS_DELAY = 1  # seconds of work before a bar appears

_JOURNAL = f"{SCRATCH}/journal.json"
_STAGE = f"{SCRATCH}/files"


class Output(NamedTuple):
    """The plan of a write."""

    shards: Mapping[str, Sequence[Entry]]
    replaces: Sequence[str]  # patterns of the old files that must not outlive it
    documents: Mapping[str, Mapping[str, Any]] = {}  # JSON files
    metadata: Mapping[str, str] = {}  # of each shard


def published(
    entries: Sequence[Entry], limit: int, fewest: int | None = None, variant: str | None = None, metadata: Any = None
) -> Output:
    """The hub's layout, in shards of about equal size. Only a tensor that is itself larger makes one exceed `limit`.

    Without `fewest`, what fits one file is written as one, with no index.
    """
    total, tag = sum(entry.nbytes for entry in entries), f".{variant}" if variant else ""
    even = total / max(fewest or 1, math.ceil(total / max(limit, 1)))
    groups: list[list[Entry]] = []
    size = 0
    for entry in entries:
        if not groups or (entry.nbytes and (size >= even or size + entry.nbytes > limit)):
            groups.append([])
            size = 0
        groups[-1].append(entry)
        size += entry.nbytes

    single, index = f"model{tag}.safetensors", f"model.safetensors.index{tag}.json"
    replaces = escape(single), escape(index), f"model{escape(tag)}-[0-9]*-of-[0-9]*.safetensors"
    if len(groups) == 1 and fewest is None:
        return Output({single: groups[0]}, replaces, {}, metadata or {})
    shards = {f"model{tag}-{n:05}-of-{len(groups):05}.safetensors": group for n, group in enumerate(groups, 1)}
    weight_map = {spec.name: file for file, group in shards.items() for entry in group for spec in entry.specs}
    return Output(
        shards, replaces, {index: {"metadata": {"total_size": total}, "weight_map": weight_map}}, metadata or {}
    )


def write(
    folder: Path,
    output: Output,
    add_files: Callable[[Path], object],
    job: str | None = None,
    workers: int = 1,
    tqdm: Any = terminal_bar,
) -> list[str]:
    """Write `output`, and what `add_files` puts into the folder that it is given. Returns the names of the files.

    After an interruption, a call with the same `job` continues from the last whole tensor of each shard.
    """
    check_target(folder, holds_weights=bool(output.shards))
    with _scratch(folder, job) as stage:
        writers = [ShardWriter(stage / name, entries, output.metadata) for name, entries in output.shards.items()]
        total, done = sum(writer.size for writer in writers), sum(writer.done for writer in writers)
        if total - done > (free := shutil.disk_usage(folder).free):
            raise CheckpointError(
                f"{folder} needs {format_bytes(total - done)}, but its disk has {format_bytes(free)} free"
            )
        for name, document in output.documents.items():
            (stage / name).write_text(json.dumps(document, indent=2) + "\n")
        add_files(stage)
        with tqdm(desc="Writing", total=total, initial=done, unit="B", unit_scale=True, delay=PROGRESS_DELAY) as bar:
            write_shards(writers, bar.update, workers)
        return _commit(folder, output.replaces, job)


def check_target(folder: Path, holds_weights: bool = True) -> None:
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{folder} is a file; the output must be a folder")
    if holds_weights and (folder / ADAPTER_CONFIG).exists():
        raise CheckpointError(
            f"{folder} holds an adapter, which Transformers would add to any weights written there: use another folder"
        )


def is_interrupted(folder: Path) -> bool:
    return os.path.exists(folder / _JOURNAL)


def refuse_interrupted(folder: Path) -> None:
    if is_interrupted(folder):
        raise CheckpointError(
            f"{folder} was being replaced when its writer stopped, or still is. "
            f"The new files are all there: `deepseek-v3 finish {folder}` moves them into place"
        )


def finish(folder: Path) -> str | None:
    """Complete a write that was stopped while its files moved in, if there is one. Returns its job."""
    if not is_interrupted(folder):
        return None
    with _locked(folder):
        job = _move_in(folder)
        shutil.rmtree(folder / SCRATCH)
    return job


def matching(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise CheckpointError(f"{path} is missing") from None
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(contents, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return contents


def _locked(folder: Path) -> contextlib.AbstractContextManager:
    try:
        return FileLock(folder / SCRATCH / "lock").acquire(blocking=False)
    except Timeout:
        raise CheckpointError(f"another run is writing {folder}") from None


@contextlib.contextmanager
def _scratch(folder: Path, job: str | None) -> Iterator[Path]:
    """A place for the new files. It outlives a failure only if there is work in it that another run can continue."""
    finish(folder)
    root, stage, is_new = folder / SCRATCH, folder / _STAGE, not folder.exists()
    root.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        resumes = job is not None and (root / "job").exists() and (root / "job").read_text() == job
        try:
            if not resumes:
                shutil.rmtree(stage, ignore_errors=True)
                (root / "job").write_text(job or "")
            stage.mkdir(exist_ok=resumes)
            yield stage
        except BaseException as error:
            is_worth_keeping = resumes or (job is not None and not isinstance(error, DeepseekV3Error))
            if not (is_worth_keeping or is_interrupted(folder)):
                shutil.rmtree(root, ignore_errors=True)
                if is_new and not any(folder.iterdir()):
                    folder.rmdir()
            raise
        shutil.rmtree(root, ignore_errors=True)


def _commit(folder: Path, replaces: Sequence[str], job: str | None) -> list[str]:
    def order(name: str) -> tuple[bool, bool, bool]:
        return ".index" in name, name.endswith(".safetensors"), name != "config.json"

    stage, draft = folder / _STAGE, folder / SCRATCH / "draft.json"
    new = sorted((path.relative_to(stage).as_posix() for path in matching(stage, ["**/*"])), key=order)
    old = sorted((path.relative_to(folder).as_posix() for path in matching(folder, replaces)), key=order, reverse=True)
    draft.write_text(json.dumps({"old": old, "new": new, "job": job}))
    _sync(*stage.rglob("*"), stage, draft)
    try:
        draft.replace(folder / _JOURNAL)
        _sync(folder / SCRATCH, folder)
        _move_in(folder)
    except KeyboardInterrupt:  # there is no way back, and the rest takes an instant
        if is_interrupted(folder):
            _move_in(folder)
        raise
    return new


def _move_in(folder: Path) -> str | None:
    """Follow the journal. Wherever this is stopped, it can be run again."""
    journal, stage = json.loads((folder / _JOURNAL).read_bytes()), folder / _STAGE
    for name in journal["old"] + journal["new"]:
        if not all((home / name).parent.resolve().is_relative_to(folder.resolve()) for home in (folder, stage)):
            raise CheckpointError(f"{folder / _JOURNAL} points outside its folder, to {name}")
    waiting = [name for name in journal["new"] if (stage / name).exists()]
    if waiting == journal["new"]:  # else they are gone, and their names may be those of new files
        for name in journal["old"]:
            (folder / name).unlink(missing_ok=True)
    for name in waiting:
        if name in (waiting[0], waiting[-1]):  # after a power cut too, neither may overtake the steps before it
            _sync(folder)
        (folder / name).parent.mkdir(exist_ok=True)
        (stage / name).replace(folder / name)
    _sync(*{(folder / name).parent for name in journal["new"]})
    (folder / _JOURNAL).unlink()
    return journal["job"]


def _sync(*paths: Path) -> None:
    for path in paths:
        if os.name == "posix" or path.is_file():  # Windows cannot open a folder
            descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
