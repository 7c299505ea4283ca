"""Write a checkpoint's folder so that it is either complete or plainly not a checkpoint."""

import contextlib
import json
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from modeling_deepseek_v3.errors import CheckpointError, DeepseekV3Error
from modeling_deepseek_v3.units import format_bytes

from .display import progress_bar
from .shards import MOST_FILES_AT_ONCE, Entry, ShardWriter, write_shards
from .source import (
    ADAPTER_CONFIG,
    CONFIG,
    CONFIG_FILES,
    GENERATION_CONFIG,
    INDEX,
    KEPT_MTP,
    LICENCE_FILES,
    RANK_FILES,
    SINGLE_FILE,
    TOKENIZER_FILES,
    WEIGHT_FILES,
    matching,
)

_SHARD_SIZE = 5 * 10**9
_SMALL_CHECKPOINT = 10**9
# Inside the output, so that it is on the same disk even where the output is a mount point.
_SCRATCH = ".unfinished"
# The weights that a loader would take for the checkpoint's. A backup or a variant beside them is not replaced.
_REPLACED_WEIGHTS = (INDEX, SINGLE_FILE, "model-[0-9]*-of-[0-9]*.safetensors", RANK_FILES, KEPT_MTP)


class Contents(NamedTuple):
    """Files by name: safetensors, and JSON."""

    shards: Mapping[str, Sequence[Entry]]
    documents: Mapping[str, Mapping[str, Any]]


def published(config: Mapping[str, Any], entries: Sequence[Entry], shard_size: int | None = None) -> Contents:
    """The layout of the hub. Only a tensor that is itself larger makes a shard exceed `shard_size`."""
    limit, total = shard_size or _SHARD_SIZE, sum(entry.nbytes for entry in entries)
    # Several shards of one size keep all the writing threads busy to the end.
    fewest = MOST_FILES_AT_ONCE if shard_size is None and total > _SMALL_CHECKPOINT else 1
    even = total / max(fewest, math.ceil(total / limit))
    groups: list[list[Entry]] = []
    size = limit
    for entry in entries:
        if size >= even or size + entry.nbytes > limit:
            groups.append([])
            size = 0
        groups[-1].append(entry)
        size += entry.nbytes
    shards = {f"model-{number:05}-of-{len(groups):05}.safetensors": group for number, group in enumerate(groups, 1)}
    weight_map = {spec.name: file for file, group in shards.items() for entry in group for spec in entry.specs}
    return Contents(shards, {INDEX: {"metadata": {"total_size": total}, "weight_map": weight_map}, CONFIG: config})


def check_output(output: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    if output.exists() and not output.is_dir():
        raise CheckpointError(f"{output} is a file; the output must be a folder")
    for folder in inputs:
        files = matching(folder, (CONFIG, *WEIGHT_FILES, *TOKENIZER_FILES))
        if output.resolve() in {folder.resolve(), *(file.resolve().parent for file in files)}:
            raise CheckpointError(f"{output} holds the files of {folder}, which are never changed")
    names = {path.name for path in output.glob("*")}
    if ADAPTER_CONFIG in names:
        raise CheckpointError(f"{output} holds an adapter, which Transformers would add to any weights written there")
    if names and not overwrite and (_SCRATCH not in names or CONFIG in names):
        raise CheckpointError(f"{output} is not empty; pass --overwrite to replace the checkpoint in it")


def write_folder(
    output: str | Path,
    contents: Contents,
    source: Path,
    overwrite: bool,
    job: str | None = None,
    tokenizer: Path | None = None,
) -> Path:
    """Write `contents` and the side files of `source`. An interrupted run with the same `job` is continued."""
    inherited = [(tokenizer or source, TOKENIZER_FILES), (source, (GENERATION_CONFIG, *LICENCE_FILES))]
    output = Path(output).expanduser()
    check_output(output, overwrite, [source])
    with _scratch(output, job) as scratch:
        writers = [ShardWriter(scratch / name, entries) for name, entries in contents.shards.items()]
        total, done = sum(writer.size for writer in writers), sum(writer.done for writer in writers)
        copies = {
            path: scratch / path.relative_to(folder) for folder, files in inherited for path in matching(folder, files)
        }
        _check_space(output, total - done + sum(path.stat().st_size for path in copies))
        for original, copy in copies.items():
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(original, copy)
        for name, document in contents.documents.items():
            (scratch / name).write_text(json.dumps(_with_code(document, source, scratch), indent=2) + "\n")
        with progress_bar("Writing", total, done) as bar:
            write_shards(writers, bar.update)
        _move_in(scratch, output)
    return output


@contextlib.contextmanager
def _scratch(output: Path, job: str | None) -> Iterator[Path]:
    """A folder for the new files. It outlives a failure only if there is work in it that another run can continue."""
    root, is_new = output / _SCRATCH, not output.exists()
    files, job_file = root / "files", root / "job"
    root.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(root / "lock").acquire(blocking=False)
    except Timeout:
        raise CheckpointError(f"another run is writing {output}") from None
    try:
        with lock:
            resumes = job is not None and job_file.exists() and job_file.read_text() == job
            if not resumes:
                if files.exists():
                    shutil.rmtree(files)
                job_file.write_text(job or "")
            files.mkdir(exist_ok=True)
            yield files
    except DeepseekV3Error:
        if not resumes:
            shutil.rmtree(root)
            if is_new:
                output.rmdir()
        raise
    shutil.rmtree(root)


def _with_code(document: Mapping[str, Any], source: Path, scratch: Path) -> Mapping[str, Any]:
    """Copy the code that a config's `auto_map` names, or else drop the entry."""
    fields = dict(document)
    if auto_map := fields.pop("auto_map", None):
        from modeling_deepseek_v3.checkpoint.remote_code import carry_over  # imports Transformers

        if kept := carry_over(auto_map, source, scratch):
            fields["auto_map"] = kept
    return fields


def _check_space(output: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(output).free):
        raise CheckpointError(f"{output} needs {format_bytes(needed)}, but its disk has {format_bytes(free)} free")


def _move_in(scratch: Path, output: Path) -> None:
    """The config is the first file to go and the last to arrive. Files that no loader reads stay."""
    (output / CONFIG).unlink(missing_ok=True)
    for stale in matching(output, (*CONFIG_FILES, *_REPLACED_WEIGHTS, *TOKENIZER_FILES, GENERATION_CONFIG)):
        stale.unlink()
    for path in sorted(matching(scratch, ["**/*"]), key=lambda path: path.name == CONFIG):
        target = output / path.relative_to(scratch)
        target.parent.mkdir(exist_ok=True)
        path.replace(target)
