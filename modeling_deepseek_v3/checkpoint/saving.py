"""Replace a folder's checkpoint without ever writing into a file that a model may be mapped from."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staged(folder: Path, variant: str | None = None) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` once all are written. A failure leaves `folder` as it was."""
    folder.mkdir(parents=True, exist_ok=True)
    tag = re.escape(f".{variant}") if variant else ""
    is_weights = re.compile(rf"model{tag}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{tag}\.json").fullmatch
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        yield Path(scratch)
        written = sorted(Path(scratch).iterdir(), key=lambda path: path.suffix == ".json")  # shards before the index
        names = {path.name for path in written}
        for path in written:
            path.replace(folder / path.name)
        if any(map(is_weights, names)):
            for stale in [path for path in folder.iterdir() if is_weights(path.name) and path.name not in names]:
                stale.unlink()
