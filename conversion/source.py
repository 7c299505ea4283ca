"""Find a checkpoint's files, in a folder or on the hub."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from modeling_deepseek_v3.checkpoint.folder import PROGRESS_DELAY, matching, read_json, refuse_interrupted
from modeling_deepseek_v3.errors import CheckpointError
from modeling_deepseek_v3.formats.modelopt import SIDE_FILE

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
RANK_FILES = "model[0-9]*-mp[0-9]*.safetensors"
# Beside the files of the inference layout lies what that layout has no place for.
KEPT_CONFIG = "config.transformers.json"
KEPT_MTP = "mtp.safetensors"
CONFIG_FILES = (CONFIG, KEPT_CONFIG, SIDE_FILE)
WEIGHT_FILES = (INDEX, "model*.safetensors", KEPT_MTP)
# What a converted checkpoint inherits. The patterns are narrow so that a stray `hf_token` file stays behind.
TOKENIZER_FILES = (
    *("tokenizer*.json", "tokenizer.model", "tiktoken.model", "tokenization_*.py", "vocab.*", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.*", "additional_chat_templates/*.jinja"),
)
GENERATION_CONFIG = "generation_config.json"
LICENCE_FILES = ("[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "*NOTICE*")
SIDE_FILES = (*TOKENIZER_FILES, GENERATION_CONFIG, *LICENCE_FILES)


def locate(source: str | Path, files: Sequence[str] = (CONFIG, *WEIGHT_FILES, *SIDE_FILES)) -> Path:
    """`source` if it exists here; else the hub's cached snapshot of that id, with these files downloaded."""
    path = Path(source).expanduser()
    if path.exists():
        refuse_interrupted(path)
        return path
    from huggingface_hub import errors, snapshot_download, utils

    class Progress(utils.tqdm):
        """Fetching a config shows no bar."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs, delay=PROGRESS_DELAY)

    try:
        return Path(snapshot_download(str(source), allow_patterns=list(files), tqdm_class=Progress))
    except errors.HFValidationError:
        raise CheckpointError(f"{source} does not exist") from None
    except Exception as error:  # those of the hub, its HTTP client and its downloader share no other base
        raise CheckpointError(f"{source} is no local path, and the hub did not give it: {error}") from error


def read_index(folder: Path) -> dict[str, str]:
    """The shard of each tensor. Empty if there is no index, or a single file, which Transformers would prefer."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX).exists():
        return {}
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise CheckpointError(f"{folder / INDEX} has no weight_map from tensors to files")
    # Judged by name, since the files of a hub snapshot are themselves links out of their folder.
    for shard in map(Path, set(weight_map.values())):
        if shard.anchor or ".." in shard.parts:
            raise CheckpointError(f"{folder / INDEX} points outside its folder, to {shard}")
    return weight_map


def shard_paths(folder: Path, wanted: Callable[[str], bool] = lambda name: True) -> list[Path]:
    """The shards that hold the wanted tensors of a checkpoint in a Hugging Face layout."""
    shards = {shard for name, shard in read_index(folder).items() if wanted(name)}
    return [folder / shard for shard in sorted(shards) or [SINGLE_FILE]]


def fingerprint(*sources: Path) -> str:
    """Changes when a file that a conversion reads does. A source is a folder, or one file."""
    folders, files = list(filter(Path.is_dir, sources)), list(filter(Path.is_file, sources))
    files += [path for folder in folders for path in matching(folder, ("*.json", "*.safetensors"))]
    files += [path for folder in folders for path in shard_paths(folder) if path.parent != folder and path.exists()]
    return repr([(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files])
