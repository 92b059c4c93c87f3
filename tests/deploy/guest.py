"""Runs rdma_guest.sh in the Soft-RoCE virtual machine, in the background."""

import shutil
import subprocess
from pathlib import Path

import checkpoint
import make_checkpoint

HERE = Path(__file__).parent
LONGEST_S = 1200  # Only a guest that hangs takes this long.


def can_boot() -> bool:
    is_debian = "ID=debian" in Path("/etc/os-release").read_text()
    return is_debian and shutil.which("qemu-system-x86_64") is not None


class Guest:
    def __init__(self, build: Path, folder: Path):
        self.folder = folder
        # Many heads in a narrow model: megabytes of state, for little arithmetic.
        make_checkpoint.make(folder / "model", checkpoint.Shape(layers="KKKM", kda_heads=32))
        command = [HERE / "soft_roce.sh", folder, HERE / "rdma_guest.sh", build, folder]
        with (folder / "console.log").open("w") as log:
            self.process = subprocess.Popen(
                ["timeout", str(LONGEST_S), *command], stdout=log, stderr=log
            )

    def records(self) -> Path:
        status = self.process.wait()
        for log in self.folder.glob("*.log"):
            print(f"---- {log}\n{log.read_text()}")
        assert status == 0
        return self.folder

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()
