"""Draw docs/speed.svg from the first table of docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
SHAPES = {"lite": "#1f5fa8", "wide": "#e08a2c"}


def main() -> None:
    page = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    table = re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE)[0]
    rows = {line.split("|")[1].strip(): re.findall(r"([\d.]+)×", line) for line in table.splitlines()}
    ratios = {work: [float(ratio) for ratio in found] for work, found in rows.items() if len(found) == len(SHAPES)}

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "speed"}
    figure, axes = plt.subplots(figsize=(7.5, 3.8), layout="constrained")
    for index, (shape, color) in enumerate(SHAPES.items()):
        values = [each[index] for each in ratios.values()]
        places = [row + (index - 0.5) * 0.4 for row in range(len(values))]
        bars = axes.barh(places, [value - 1 for value in values], 0.38, left=1, color=color, label=shape)
        axes.bar_label(bars, [f"{value:g}×" for value in values], padding=3)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50], [f"{tick}×" for tick in ticks])
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.set(xlabel="Speed over stock Transformers, on two CPU cores", xlim=(1, 70), ylim=(len(ratios) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(title="Shape", frameon=False, loc="lower right")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
