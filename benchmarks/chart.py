"""Draw docs/speed.svg from the first table of docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
COLORS = {"Ours": "#1f5fa8", "ik_llama.cpp": "#e08a2c", "llama.cpp": "#8a8a8a", "Stock": "#c8c8c8"}


def main() -> None:
    page = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    table = re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE)[0]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "speed"}
    figure, axes = plt.subplots(figsize=(7.5, 6.5), layout="constrained")
    peer = header.index("ik_llama.cpp")
    for index, (side, color) in enumerate(COLORS.items()):
        column = header.index(side)
        measured = {place + (index - 1.5) * 0.21: row for place, row in enumerate(rows) if row[column]}
        ratios = [float(row[column].replace(",", "")) / float(row[peer]) for row in measured.values()]
        bars = axes.barh(list(measured), ratios, 0.2, color=color, label=side)
        axes.bar_label(bars, [row[column] for row in measured.values()], padding=3, fontsize=7)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.set(xlabel="Speed over ik_llama.cpp; labels are tokens a second", ylim=(len(rows) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
