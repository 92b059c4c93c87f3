"""--kv-cache-dtype fp8 through the cluster."""

import accuracy
import pytest
from client import GREEDY, prompt_of
from test_accuracy import golden_and_model

FP8 = "--kv-cache-dtype=fp8"


@pytest.mark.parametrize("name", ["hybrid", "all_mla"])
def test_logprobs_stay_near_those_of_float32(launch, tmp_path, name):
    golden = golden_and_model(name, tmp_path)
    errors = accuracy.relative_errors(
        launch.serve(FP8, *accuracy.DISAGGREGATED, model=tmp_path), golden
    )
    # E4M3 has four bits fewer than bf16, and the latents are one of many things that are rounded.
    assert max(errors["prompt_median"], errors["answer_median"]) < 8


def test_a_hand_off_moves_shorter_lines_and_changes_nothing(launch, tmp_path):
    layers = len(golden_and_model("all_mla", tmp_path)["shape"]["layers"])
    apart = launch.serve(FP8, *accuracy.DISAGGREGATED, model=tmp_path)
    alone = launch.serve(FP8, "--prefill=0", "--decode=1", model=tmp_path)
    request = {"token_ids": prompt_of(300), "max_tokens": 8, "logprobs": 0, **GREEDY}
    moved, stayed = apart.generate(**request), alone.generate(**request)
    assert moved.timings.transfer_bytes == 300 * layers * 640
    assert moved.tokens == stayed.tokens
    assert moved.logprobs == pytest.approx(stayed.logprobs, abs=0.05)
