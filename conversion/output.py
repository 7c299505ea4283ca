"""What a command's output folder may be, and what it inherits from the source."""

import json
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from modeling_deepseek_v3.auto_map import carry_over
from modeling_deepseek_v3.checkpoint import folder
from modeling_deepseek_v3.checkpoint.folder import Output, matching
from modeling_deepseek_v3.checkpoint.shards import Entry
from modeling_deepseek_v3.errors import CheckpointError
from modeling_deepseek_v3.formats import QUANTIZATION_FILES

from .source import (
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    KEPT_CONFIG,
    KEPT_MTP,
    LICENCE_FILES,
    RANK_FILES,
    SINGLE_FILE,
    TOKENIZER_FILES,
    WEIGHT_FILES,
)

_SHARD_SIZE = 5 * 10**9
_SMALL_CHECKPOINT = 10**9
_FILES_AT_ONCE = 8
# What a loader would take for the checkpoint's. A backup or a variant beside them is not replaced.
REPLACED = (
    *(INDEX, SINGLE_FILE, "model-[0-9]*-of-[0-9]*.safetensors", RANK_FILES, KEPT_MTP),
    *(KEPT_CONFIG, *QUANTIZATION_FILES, *TOKENIZER_FILES, GENERATION_CONFIG),
)


def published(entries: Sequence[Entry], shard_size: int | None = None) -> Output:
    # Several shards of one size keep all the writing threads busy to the end.
    is_large = shard_size is None and sum(entry.nbytes for entry in entries) > _SMALL_CHECKPOINT
    output = folder.published(entries, shard_size or _SHARD_SIZE, fewest=_FILES_AT_ONCE if is_large else 1)
    return output._replace(replaces=REPLACED)


def check_output(out: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    for source in inputs:
        files = matching(source, (CONFIG, *WEIGHT_FILES, *TOKENIZER_FILES))
        home = source.parent if source.is_file() else source
        if out.resolve() in {home.resolve(), *(file.resolve().parent for file in files)}:
            raise CheckpointError(f"{out} holds the files of {source}, which are never changed")
    folder.check_target(out)
    names = {path.name for path in out.glob("*")} - {folder.SCRATCH}
    if names and not (overwrite or folder.is_interrupted(out)):
        raise CheckpointError(f"{out} is not empty; pass --overwrite to replace the checkpoint in it")


def write_folder(
    out: str | Path,
    output: Output,
    configs: Mapping[str, Mapping[str, Any]],
    source: Path,
    overwrite: bool,
    job: str,
    tokenizer: Path | None = None,
    texts: Mapping[str, str] = {},
) -> Path:
    """Write `output`, `configs`, `texts` and the side files of `source`. A stopped run of this `job` is continued."""

    def add_files(stage: Path) -> None:
        for home, patterns in (tokenizer or source, TOKENIZER_FILES), (source, (GENERATION_CONFIG, *LICENCE_FILES)):
            for original in matching(home, patterns):
                copy = stage / original.relative_to(home)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(original, copy)
        for name, text in texts.items():
            (stage / name).write_text(text, encoding="utf-8")
        for name, config in configs.items():
            fields = dict(config)
            if auto_map := carry_over(fields.pop("auto_map", None) or {}, source, stage):
                fields["auto_map"] = auto_map
            (stage / name).write_text(json.dumps(fields, indent=2) + "\n")

    out = Path(out).expanduser()
    if folder.finish(out) != job:
        check_output(out, overwrite, [source])
        folder.write(out, output, add_files, job, _FILES_AT_ONCE)
    return out


def finish(out: str | Path) -> Path:
    """Move the files of a save or a conversion into place, if it was stopped while it did so."""
    out = Path(out).expanduser()
    if not folder.is_interrupted(out):
        raise CheckpointError(f"{out} holds no save or conversion that was stopped while its files moved in")
    folder.finish(out)
    return out
