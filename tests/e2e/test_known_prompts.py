"""deltactl doctor --model."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from scripted import LENGTH, ScriptedWorker
from test_deltactl import run

ROOT = Path(__file__).resolve().parents[2]
PUBLISHED = ROOT.parent / "shared/model"
REVOLUTION = (
    "The French Revolution (1789–1799) was a period of radical political and social upheaval in "
    "France"
)


def examine(server, worker, replies: list[str], status: int):
    with ThreadPoolExecutor(1) as pool:
        doctor = pool.submit(run, server, "doctor", "--model", status=status)
        for reply in replies:
            asked = worker.next_run()
            assert asked.sampling.temperature == 0
            tokens = worker.vocabulary.spell(reply)[: asked.sampling.max_tokens]
            worker.emit(asked.sequences[0].id, tokens, LENGTH)
        return doctor.result()


def verdicts(result) -> list[str]:
    lines = [line.split()[:2] for line in result.stdout.decode().splitlines()]
    return [" ".join(words) for words in lines if words[0] in ("ok", "MISMATCH")]


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the published tokenizer")
def test_the_published_tokenizer_and_the_right_replies_pass(build, launch):
    worker = ScriptedWorker(build, PUBLISHED)
    server = launch.serve(model=PUBLISHED, workers=[worker])
    result = examine(server, worker, [REVOLUTION + ", and", " Paris."], status=0)
    assert verdicts(result) == ["ok tokens", "ok reply"] * 2
    worker.server.stop(0)


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        ([REVOLUTION, " Paris"], ["ok reply", "ok reply"]),
        ([REVOLUTION[:-1], " Paris"], ["MISMATCH reply", "ok reply"]),
        ([REVOLUTION, "Paris"], ["ok reply", "MISMATCH reply"]),
    ],
    ids=["right", "cut short", "no space"],
)
def test_each_reply_is_judged_apart_from_the_tokens(scripted, replies, expected):
    result = examine(scripted, scripted.worker, replies, status=1)
    assert verdicts(result)[::2] == ["MISMATCH tokens"] * 2
    assert verdicts(result)[1::2] == expected


def test_the_demo_model_is_not_the_published_one(launch):
    server = launch.serve("--prefill=0", model=ROOT / "demo/model")
    result = run(server, "doctor", "--model", status=1)
    assert verdicts(result) == ["MISMATCH tokens", "MISMATCH reply"] * 2
    assert b'expected " Paris"' in result.stdout
    assert b"found 4 mismatches" in result.stderr
