#!/usr/bin/env python3
"""Writes tests/e2e/goldens from transformers, on the CPU."""

import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

import demo_data
import demo_text
import make_checkpoint
import reference
import torch
import transformers
from checkpoint import Shape
from demo_text import Turn

ROOT = Path(__file__).resolve().parent.parent
GOLDENS = ROOT / "tests" / "e2e" / "goldens"

SHAPES = {
    # Like the published pattern, it ends on a short group.
    "hybrid": Shape(layers="KKKMKM", experts=13, experts_per_token=4),
    "all_mla": Shape(layers="MMM", mla_heads=3, dense_layers=0, shared_experts=2),
    "all_kda": Shape(layers="KKK", kda_heads=3, hidden=256, dense_layers=2, experts=5),
    # Every token takes every expert, so no near tie hides an error in their weights.
    "mla_first": Shape(layers="MKMK", mla_heads=1, experts=3, experts_per_token=3),
}


def demo_sequences() -> list[list[int]]:
    """Recall trials, each cut just before its code's last digit, which the answer then repeats."""
    corpus = demo_data.Corpus(demo_data.learn_tokens())
    sequences = []
    for seed, length in enumerate(reference.PROMPT_LENGTHS):
        prompt, answer = demo_text.recall_trial(seed, sentences=length // 10)
        tokens, _ = corpus.encode([Turn("user", prompt), Turn("assistant", answer)])
        *before, digit, _full_stop, _end_of_turn = tokens
        sequences.append(before + [digit] * reference.ANSWER_TOKENS)
    return sequences


def golden_of(folder: Path, sequences: list[list[int]]) -> dict[str, Any]:
    exact, rough = (
        [reference.predict(model, tokens) for tokens in sequences]
        for model in (reference.load(folder, dtype) for dtype in (torch.float32, torch.bfloat16))
    )
    return reference.golden(sequences, exact, rough)


def write(name: str, golden: dict[str, Any]) -> None:
    golden = {"transformers": transformers.__version__, **golden}
    text = json.dumps(golden, separators=(",", ":")).replace('{"prompt":[', '\n{"prompt":[')
    (GOLDENS / f"{name}.json").write_text(text + "\n")
    print(name, golden["bf16_error"])


def main() -> None:
    for name, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            make_checkpoint.make(Path(folder), shape)
            golden = golden_of(Path(folder), reference.random_sequences(shape.vocab, seed=0))
        write(name, {"shape": dataclasses.asdict(shape), **golden})
    write("demo", golden_of(ROOT / "demo" / "model", demo_sequences()))


if __name__ == "__main__":
    main()
