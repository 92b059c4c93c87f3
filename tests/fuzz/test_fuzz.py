"""Each fuzzer, for a fixed number of inputs from a fixed seed."""

import subprocess
from pathlib import Path

import pytest


@pytest.mark.timeout(900)
def test_no_input_breaks_a_parser(tmp_path):
    script = Path(__file__).with_name("run.sh")
    result = subprocess.run([script, tmp_path], capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-5000:]
    assert result.stderr.count("\nDone ") == len(list(script.parent.glob("fuzz_*.c")))
