import subprocess

import pytest


class Loader:
    """Runs load_model.c."""

    def __init__(self, program):
        self.program = program

    def run(self, model, *options, **how):
        command = [self.program, model, *options]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", **how)

    def fingerprint(self, model, *options, **how):
        result = self.run(model, *options, **how)
        assert result.returncode == 0, result.stderr
        return result.stdout.split()[0]

    def refusal(self, model, *options, **how):
        result = self.run(model, *options, **how)
        assert result.returncode == 1
        assert len(result.stderr.splitlines()) == 1, result.stderr
        return result.stderr


@pytest.fixture(scope="session")
def loader(build):
    return Loader(build / "tests/bin/load_model")
