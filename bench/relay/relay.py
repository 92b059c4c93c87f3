"""What the coordinator itself costs, with a worker that computes nothing.

    python bench/relay/relay.py --build build

It opens many streams, and sends each one a token a step. A step begins once the clients have read
the last one, so no two tokens share a write. The coordinator has one core to itself meanwhile, and
only its own CPU time is counted.
"""

import argparse
import os
import resource
import selectors
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "tests/e2e"), str(ROOT / "tools")]

from cluster import Launcher  # noqa: E402
from scripted import CONTEXT_TOKENS, LENGTH, ScriptedWorker  # noqa: E402
from web import completion_bytes, connect, send  # noqa: E402

TOKEN = 300
DEMO = ROOT / "demo"  # Its vocabulary has whole words, so 5 MB is about a million tokens.


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().split()[13:15]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def loop_seconds(pid: int) -> float:
    """The main thread's CPU time, which other programs on a busy machine do not add to."""
    return int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0]) / 1e9


def peak_megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def pin(pid: int, cores: set[int]) -> None:
    for thread in os.listdir(f"/proc/{pid}/task"):
        os.sched_setaffinity(int(thread), cores)


def relay(server: Any, worker: Any, protocol: str, streams: int, steps: int) -> None:
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        calls = []
        for _ in range(streams):
            if protocol == "gRPC":
                calls.append(server.stream(token_ids=[TOKEN] * 100, timeout=None))
                continue
            connection = stack.enter_context(connect(server))
            connection.sendall(
                completion_bytes(prompt=[TOKEN] * 100, stream=True, max_tokens=steps)
            )
            connection.recv(4096)  # The headers.
            selector.register(connection, selectors.EVENT_READ, connection)
        sequences = [worker.next_run().sequences[0].id for _ in range(streams)]
        step = [{"id": sequence, "token": {"token": TOKEN}} for sequence in sequences]

        cores = os.sched_getaffinity(0)
        pin(server.pid, {min(cores)})
        pin(os.getpid(), cores - {min(cores)} or cores)
        stack.callback(pin, os.getpid(), cores)
        start = cpu_seconds(server.pid)
        for _ in range(steps):
            worker.outbox.put(step)
            unread = streams - len([next(call) for call in calls])
            while unread > 0:
                unread -= sum(key.data.recv(4096).count(b"data: ") for key, _ in selector.select())
        rate = streams * steps / (cpu_seconds(server.pid) - start)
        print(f"{protocol}: {streams} streams, {rate:,.0f} tokens a CPU second, ", end="")
        print(f"at most {peak_megabytes(server.pid):.0f} MB")


def probe_health(server: Any, worker: Any) -> None:
    story = (DEMO / "story.txt").read_text()
    body = completion_bytes(prompt=story * (5_000_000 // len(story) + 1), max_tokens=1)
    waits, works = [], []
    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        for _ in range(8):
            pool.submit(stack.enter_context(connect(server)).sendall, body)
        while worker.runs.qsize() < 8:
            start, worked = time.monotonic(), loop_seconds(server.pid)
            assert send(server, "GET", "/health")[0] == 200
            waits.append(time.monotonic() - start)
            works.append(loop_seconds(server.pid) - worked)
            time.sleep(0.005)
        for run in worker.runs.queue:
            worker.emit(run.sequences[0].id, [TOKEN], LENGTH)
    print(f"/health during eight 5 MB prompts: at most {max(waits) * 1e3:.0f} ms; ", end="")
    print(f"the event loop's own work in one probe: at most {max(works) * 1e3:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--streams", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory() as scratch:
        model = DEMO / "model"
        launch = Launcher(options.build.resolve(), "cpu", model, Path(scratch))
        for trial in ("HTTP", "gRPC", "health"):
            worker = ScriptedWorker(launch.build, model)
            server = launch.serve(f"--max-model-len={CONTEXT_TOKENS}", workers=[worker])
            try:
                if trial == "health":
                    probe_health(server, worker)
                else:
                    relay(server, worker, trial, options.streams, options.steps)
            finally:
                server.stop()
                worker.server.stop(0)


if __name__ == "__main__":
    main()
