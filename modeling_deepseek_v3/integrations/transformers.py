"""Transformers cannot read a config that starts with a byte-order mark, as Windows editors save it.

It calls such a config.json invalid, and silently leaves out such a generation_config.json. The Auto classes read the
file before they know whose model it is, so no class of ours can step in. Every file that loaded before loads the same.
"""

import json
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig


def patch() -> None:
    PreTrainedConfig._dict_from_json_file = classmethod(lambda cls, file: cls._decode_special_floats(_read(file)))
    GenerationConfig._dict_from_json_file = staticmethod(_read)


def _read(file: str | Path) -> Any:
    return json.loads(Path(file).read_text("utf-8-sig"))
