"""Running the tools that the deployment tests need."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, stdin: str = "", **options) -> str:
    """Returns the output of a command that must succeed."""
    result = subprocess.run(
        list(map(str, command)), input=stdin, capture_output=True, text=True, **options
    )
    assert result.returncode == 0, f"{command}\n{result.stdout[-4000:]}\n{result.stderr[-4000:]}"
    return result.stdout


def needs(*programs: str) -> None:
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")


def needs_root() -> None:
    if os.geteuid() != 0:
        pytest.skip("needs root, to make namespaces")
