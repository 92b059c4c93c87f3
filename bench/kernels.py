#!/usr/bin/env python3
"""Checks and times each GPU operation, and its peers on the same card.

Needs a build made with -DDELTAD_TESTS=ON. The peers need torch, transformers and fla-core.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import report

BENCH = Path(__file__).resolve().parent


def results(*command: str | Path) -> list[Any]:
    output = subprocess.check_output(command, text=True)
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=BENCH.parent / "build")
    parser.add_argument("--output", type=Path, default=Path("kernels.json"))
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    ours: dict[str, float] = {}
    peers: dict[str, tuple[str, float]] = {}
    for source in sorted(BENCH.glob("kernels/*.c")):
        for result in results(options.build / f"bench/bin/bench_{source.stem}"):
            ours[result["name"]] = result["ms"]
        peer = BENCH / f"peers/{source.stem}.py"
        if peer.exists() and not options.no_peers:
            for result in results(sys.executable, peer):
                peers[result["name"]] = result["peer"], result["ms"]
    report.write(options.output, ours, peers)


if __name__ == "__main__":
    main()
