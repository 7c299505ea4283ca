"""What the commands show on a terminal."""

from collections.abc import Sequence

from tqdm import tqdm

from modeling_deepseek_v3.checkpoint.folder import PROGRESS_DELAY


def progress_bar(description: str, total: int) -> tqdm:
    """Bytes and time left."""
    pace = {"delay": PROGRESS_DELAY, "mininterval": 0.5}
    return tqdm(desc=description, total=total, unit="B", unit_scale=True, **pace)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Labels on the left, figures aligned to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([label.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for label, *cells in rows)


def one_line(text: object) -> str:
    """Names come from other people's files, and must neither break a line nor steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in " ".join(str(text).split()))
