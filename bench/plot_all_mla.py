#!/usr/bin/env python3
"""Draws bench_model's output for two models: plot_all_mla.py hybrid.jsonl all-mla.jsonl out.png"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

MODELS = ("Kimi Linear", "All MLA")
PANELS = {"decode:1": "A step of one sequence", "chunk": "8K tokens of prefill"}


def curve(path: str, case: str) -> list[tuple[int, float]]:
    """Contexts in K tokens, with their times."""
    points = []
    for result in map(json.loads, Path(path).read_text().splitlines()):
        name, _, tokens = result["name"].rpartition(":")
        if name == case:
            points.append((int(tokens) // 1024, result["ms"]))
    return sorted(points)


def main() -> None:
    *inputs, output = sys.argv[1:]
    figure, row = pyplot.subplots(ncols=len(PANELS), figsize=(8, 3.4), layout="constrained")
    for axes, (case, title) in zip(row, PANELS.items(), strict=True):
        for model, path in zip(MODELS, inputs, strict=True):
            axes.plot(*zip(*curve(path, case), strict=True), marker="o", label=model)
        axes.set(title=title, xlabel="Context (K tokens)", ylabel="Time (ms)", ylim=0)
        axes.set_xticks(range(0, 1025, 256))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    main()
