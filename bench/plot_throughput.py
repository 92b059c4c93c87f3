#!/usr/bin/env python3
"""Draws serving.py's throughput against latency: plot_throughput.py serving.json out.png"""

import json
import re
import sys
from pathlib import Path

from matplotlib import pyplot


def main() -> None:
    figures = {row["name"]: row["ours"] for row in json.loads(Path(sys.argv[1]).read_text())}
    clients = re.findall(r"load_(\d+)_per_token", " ".join(figures))
    latencies = [figures[f"load_{count}_per_token"] for count in clients]
    rates = [figures[f"load_{count}_tokens_per_s"] for count in clients]
    figure, axes = pyplot.subplots(figsize=(6.4, 3.6), layout="constrained")
    axes.plot(latencies, rates, marker="o")
    for count, latency, rate in zip(clients, latencies, rates, strict=True):
        axes.annotate(count, (latency, rate), xytext=(6, -11), textcoords="offset points")
    axes.set(xlabel="Median time for a token (ms)", ylabel="Output tokens a second")
    axes.set(title="One worker, by concurrent requests", xlim=(0, max(latencies) * 1.1), ylim=0)
    axes.grid(alpha=0.3)
    figure.savefig(sys.argv[2], dpi=110)


if __name__ == "__main__":
    main()
