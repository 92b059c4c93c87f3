"""What a leak would make grow, read from /proc while the cluster is at rest."""

import os
import re
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

# By how much each may grow after the warm-up. A full run has about a hundred faults.
ALLOWANCES = {
    "resident KiB": 2048,
    "descriptors": 2,
    "threads": 2,
    "mappings": 8,
    "shared mappings": 0,
    "shared segments": 0,
    "files": 0,
    "metric series": 0,
}
WARM_UP_SHARE = 0.25
WINDOW = 5  # A level is the median of this many samples.

Sample = dict[tuple[str, str], int]  # By owner and quantity.


def shared_mappings(pid: int) -> list[str]:
    """A System V segment's id, or a file's path, for each."""
    maps = Path(f"/proc/{pid}/maps").read_text()
    return re.findall(r"(\d+) +/SYSV", maps) + re.findall(r"/dev/shm/\S+", maps)


def of_process(pid: int) -> dict[str, int]:
    folder = Path(f"/proc/{pid}")
    memory = (folder / "smaps_rollup").read_text()
    return {
        # Its own. How much of a peer's segments is resident goes by that peer's age.
        "resident KiB": int(re.search(r"Anonymous:\s+(\d+)", memory)[1]),
        "descriptors": len(os.listdir(folder / "fd")),
        "threads": len(os.listdir(folder / "task")),
        "mappings": len((folder / "maps").read_text().splitlines()),
        "shared mappings": len(shared_mappings(pid)),
    }


def processor_s(pid: int) -> float:
    """With the children that it has reaped."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


class Vitals:
    def __init__(self, server, watched: dict[str, int], folder: Path):
        self.server = server
        self.watched = watched
        self.folder = folder
        self.samples: list[Sample] = []
        self.segments: set[str] = set()  # Ours, since other programs on the host have some too.

    def shared_segments(self) -> int:
        for worker in self.server.workers():
            self.segments.update(shared_mappings(worker.pid))
        ids = [line.split()[1] for line in Path("/proc/sysvipc/shm").read_text().splitlines()]
        return len(self.segments & {*ids, *map(str, Path("/dev/shm").iterdir())})

    def take(self) -> Sample:
        sample = {
            (name, quantity): value
            for name, pid in self.watched.items()
            for quantity, value in of_process(pid).items()
        }
        page = self.server.metrics_page().splitlines()
        sample["cluster", "shared segments"] = self.shared_segments()
        sample["cluster", "files"] = len(list(self.folder.rglob("*")))
        sample["cluster", "metric series"] = sum(not line.startswith("#") for line in page)
        self.samples.append(sample)
        return sample


class Levels(NamedTuple):
    """After the warm-up."""

    start: int
    peak: int
    end: int


def levels(samples: list[Sample]) -> dict[tuple[str, str], Levels]:
    warm = samples[int(len(samples) * WARM_UP_SHARE) :]
    assert len(warm) >= 2 * WINDOW, f"{len(samples)} rounds are too few to tell; raise --minutes"
    windows = [warm[first : first + WINDOW] for first in range(len(warm) - WINDOW + 1)]
    found = {}
    for key in warm[0]:
        medians = [median_low(sample[key] for sample in window) for window in windows]
        found[key] = Levels(medians[0], max(medians), medians[-1])
    return found


def grown(samples: list[Sample]) -> list[str]:
    """By the peak, since what only a time-out frees may be gone by the end."""
    return [
        f"{owner}: {quantity} grew from {level.start} to {level.peak}"
        for (owner, quantity), level in levels(samples).items()
        if level.peak - level.start > ALLOWANCES[quantity]
    ]
