#!/usr/bin/env python3
"""Checks and times each GPU operation, and its peers on the same card.

Needs a build made with -DDELTAD_TESTS=ON. The peers need torch and fla-core.
"""

import argparse
from pathlib import Path

import report

BENCH = Path(__file__).resolve().parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=BENCH.parent / "build")
    parser.add_argument("--output", type=Path, default=Path("kernels.json"))
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    ours: dict[str, float] = {}
    peers: dict[str, tuple[str, float]] = {}
    for source in sorted(BENCH.glob("kernels/*.c")):
        for result in report.results(options.build / f"bench/bin/bench_{source.stem}"):
            ours[result["name"]] = result["ms"]
        peer = BENCH / f"peers/{source.stem}.py"
        if peer.exists() and not options.no_peers:
            peers |= report.peer_results(peer)
    report.write(options.output, ours, peers)


if __name__ == "__main__":
    main()
