"""What the peers' benchmarks share: timing from a CUDA graph, and the line of JSON."""

import json
import statistics
from collections.abc import Callable

import torch

TIMED_REPLAYS = 5


def time_ms(call: Callable[[int], object], calls: int) -> float:
    """The median time of one call, from replays of call(0) to call(calls - 1)."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(calls):
            call(index)
    graph.replay()
    times = []
    for _ in range(TIMED_REPLAYS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / calls)
    return float(statistics.median(times))


def report(name: str, peer: str, ms: float, error: float, bound: float) -> None:
    if not error <= bound:
        raise SystemExit(f"{name}: {peer}'s error is {error:.2e}")
    device = torch.cuda.get_device_name()
    result = {"name": name, "peer": peer, "ms": ms, "error": error, "device": device}
    print(json.dumps(result), flush=True)
