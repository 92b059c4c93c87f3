"""The published shape in bf16, with seeded weights, as two ranks and then as one worker. On a
single GPU it needs the memory of an H200."""

import re

import checkpoint
import make_checkpoint
import numpy as np
import pytest
from client import GREEDY, prompt_of, wait_until

SHAPE = checkpoint.PUBLISHED
PROMPT_TOKENS = 2000
ANSWER_TOKENS = 8
FLAGS = ("--prefill=0", "--decode=1", "--synthetic-weights", "--host-cache-bytes=0")


def bytes_for_each_token(server, tokens: int, tokens_before: int, bytes_before: float) -> float:
    picks = (len(SHAPE.layers) - SHAPE.dense_layers) * SHAPE.experts_per_token
    total = (tokens_before + tokens) * picks
    wait_until(lambda: server.metric("deltad_rank_tokens_total") >= total, "the tally")
    return (server.metric("deltad_exchange_bytes_total") - bytes_before) / tokens


def errors_against(server, tokens: list[int], logprobs: list[float]):
    want = server.generate(token_ids=tokens, max_tokens=0, prompt_logprobs=0).prompt_logprobs
    errors = np.abs(np.subtract(logprobs, want))
    print(f"errors of {len(errors)}: median, 99% and most {np.quantile(errors, (0.5, 0.99, 1))}")
    return errors


@pytest.mark.gpu
def test_two_ranks_answer_as_one_worker(launch, device, tmp_path):
    if device != "cuda":
        pytest.skip("needs --device cuda")
    make_checkpoint.write_all_but_weights(tmp_path, SHAPE)
    prompt = prompt_of(PROMPT_TOKENS)
    group = launch.serve(*FLAGS, "--expert-parallel=2", model=tmp_path)
    assert len(re.findall(r" 51\.\d+ GB of weights", group.log)) == 2
    scores = group.generate(token_ids=prompt, max_tokens=1, prompt_logprobs=0).prompt_logprobs
    print(f"{bytes_for_each_token(group, len(prompt), 0, 0):.0f} bytes for each prompt token")
    before = group.metric("deltad_exchange_bytes_total")
    answer = group.generate(token_ids=prompt[:1], max_tokens=ANSWER_TOKENS, logprobs=0, **GREEDY)
    each = bytes_for_each_token(group, ANSWER_TOKENS, len(prompt), before)
    print(f"{each:.0f} bytes for each token of a lone stream")
    assert group.stop() == 0

    alone = launch.serve(*FLAGS, model=tmp_path)
    # Rounding flips routing choices. One worker's own two routes show how much that is worth.
    own = alone.generate(token_ids=[1], max_tokens=1000, seed=0, logprobs=0, ignore_eos=True)
    noise = errors_against(alone, [1, *own.tokens], own.logprobs)
    in_prompt = errors_against(alone, prompt, scores)
    in_answer = errors_against(alone, prompt[:1] + answer.tokens, answer.logprobs)
    for quantile in (0.5, 0.99, 1):
        assert np.quantile(in_prompt, quantile) < 2 * np.quantile(noise, quantile)
    assert in_answer.max() < noise.max()
