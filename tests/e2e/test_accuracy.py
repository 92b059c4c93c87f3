"""Log-probabilities through the disaggregated cluster, against transformers in float32."""

import os

import accuracy
import checkpoint
import make_checkpoint
import pytest


def golden_and_model(name, folder):
    golden = accuracy.load_golden(name)
    make_checkpoint.make(folder, checkpoint.Shape(**golden["shape"]), shard_bytes=4 << 20)
    return golden


@pytest.mark.parametrize("name", ["hybrid", "all_mla", "all_kda", "mla_first"])
def test_logprobs_are_within_the_error_of_bf16(launch, tmp_path, name):
    golden = golden_and_model(name, tmp_path)
    server = launch.serve(*accuracy.DISAGGREGATED, model=tmp_path)
    assert accuracy.excesses(server, golden) == {}


@pytest.mark.parametrize("part", ["nothing", "matrices", "history", "latents"])
def test_the_comparison_notices_dropped_state(launch, build, tmp_path, part):
    golden = golden_and_model("hybrid", tmp_path)
    forgetful = {
        "program": build / "tests/bin/forgetful_worker",
        "env": os.environ | {"FORGET": part},
    }
    workers = [
        launch.worker("prefill", model=tmp_path),
        launch.worker("decode", model=tmp_path, **forgetful),
    ]
    server = launch.serve("--disaggregate-above=0", model=tmp_path, workers=workers)
    server.wait_for_workers(2)
    excesses = accuracy.excesses(server, golden)
    if part == "nothing":
        assert excesses == {}
    else:
        assert excesses["answer_median"] > 3
        assert "prompt_median" not in excesses


def test_fp8_experts_add_a_bounded_error(launch, tmp_path):
    golden = golden_and_model("hybrid", tmp_path)
    server = launch.serve(*accuracy.DISAGGREGATED, "--quantization=fp8", model=tmp_path)
    # FP8 has 3 fraction bits to bf16's 7, and only the experts' weights are rounded to it.
    errors = accuracy.relative_errors(server, golden)
    assert 1 < errors["prompt_median"] < 4 and 1 < errors["answer_median"] < 4
