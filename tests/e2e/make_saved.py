"""Writes the saved context that every later release must open. From the repository's root:

    PYTHONPATH=tools python tests/e2e/make_saved.py build FOLDER

It is for a new format's file, which goes beside the earlier ones and never in their place.
"""

import sys
import tempfile
from pathlib import Path

import checkpoint
import make_checkpoint
from attachment import prompt_of
from cluster import Launcher, Server

FOLDER = Path(__file__).parent / "saved"
SHAPE = checkpoint.Shape(layers="KMKM", kda_heads=1, mla_heads=1, max_length=2048)
KEY, NAME, PROMPT = "key", "first", prompt_of(20)


def serve(launch: Launcher, model: Path, state: Path) -> Server:
    return launch.serve("--prefill=0", f"--api-key={KEY}", f"--state-dir={state}", model=model)


def main(build: Path, state: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch) / "model"
        make_checkpoint.make(model, SHAPE)
        with Launcher(build, "cpu", model, Path(scratch)) as launch:
            server = serve(launch, model, state)
            server.call("Contexts/Create", key=KEY, name=NAME, token_ids=PROMPT)
            server.call("Contexts/Save", key=KEY, name=NAME)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
