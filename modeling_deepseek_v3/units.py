"""Sizes in bytes, as users write and read them."""

import re
import sys

from tqdm import tqdm

from .errors import UnsupportedError

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?")


def parse_bytes(size: float | str) -> int:
    """5GB is 5 × 1000³ and 5GiB is 5 × 1024³."""
    if isinstance(size, int | float) and size >= 0:
        return int(min(size, sys.maxsize))
    if not (match := _SIZE.fullmatch(str(size).strip().upper())):
        raise UnsupportedError(f"{size!r} is no size; write one like 500MB, 4.5GB or 80GiB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " KMGT".index(prefix or " "))


def format_bytes(count: float) -> str:
    return tqdm.format_sizeof(count, "B")
