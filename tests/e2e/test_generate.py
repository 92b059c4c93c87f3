"""Generation through a prefill and a decode worker, with a plain grpcio client."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from client import GREEDY, LENGTH, STOP, Answer, prompt_of

END_OF_TURN = 770


def test_the_last_reply_accounts_for_the_request(cluster):
    answer = cluster.generate(token_ids=prompt_of(300, 1), max_tokens=8, request_id="r-1", **GREEDY)
    assert len(answer.tokens) == 8
    assert [reply.finish_reason for reply in answer.replies] == [0] * 7 + [LENGTH]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (300, 8)
    assert answer.replies[-1].request_id == "r-1"
    timings = answer.timings
    assert timings.prefill_worker == cluster.workers("prefill")[0].address
    assert timings.decode_worker == cluster.workers("decode")[0].address
    assert timings.transfer_bytes > 300 * 576 * 2 and timings.transport
    assert 0 < timings.prefill_seconds < timings.first_token_seconds < timings.total_seconds
    assert 0 < timings.transfer_seconds < timings.total_seconds
    cluster.wait_until_idle()


@pytest.mark.parametrize("length", [1, 2, 255, 256, 257])
@pytest.mark.parametrize("max_tokens", [1, 2, 3])
def test_a_hand_off_answers_as_one_worker_does(cluster, judge, length, max_tokens):
    prompt = prompt_of(length, length * 10 + max_tokens)
    request = {"token_ids": prompt, "max_tokens": max_tokens, "logprobs": 0, **GREEDY}
    answer = cluster.generate(**request)
    judge.assert_same(request, answer)
    assert len(answer.tokens) == max_tokens
    assert (answer.timings.transfer_bytes > 0) == (max_tokens > 1)


def test_the_judge_notices_a_lost_or_repeated_token(cluster, judge):
    prompt = prompt_of(30)
    replies = cluster.generate(token_ids=prompt, max_tokens=40, logprobs=0, **GREEDY).replies
    for damaged in (replies[:9] + replies[10:], replies[:10] + replies[9:]):
        with pytest.raises(AssertionError):
            judge.assert_whole(prompt, Answer(damaged))


def test_only_long_prompts_go_through_the_prefill_pool(launch):
    server = launch.serve("--disaggregate-above=100")
    short = server.generate(token_ids=prompt_of(100, 1), max_tokens=2, **GREEDY).timings
    long = server.generate(token_ids=prompt_of(101, 2), max_tokens=2, **GREEDY).timings
    assert short.prefill_worker == short.decode_worker and short.transfer_bytes == 0
    assert long.prefill_worker != long.decode_worker and long.transfer_bytes > 0


def test_text_ids_and_messages_are_one_prompt(cluster):
    messages = [{"role": "user", "content": "a\0b 삼겹살"}]
    ids = list(cluster.call("Tokenizer/Tokenize", messages=messages).token_ids)
    text = cluster.call("Tokenizer/Detokenize", token_ids=ids).text
    assert "a\0b 삼겹살<|im_end|>" in text
    answers = [
        cluster.generate(**prompt, max_tokens=4, cache_salt=str(i), **GREEDY)
        for i, prompt in enumerate([{"messages": messages}, {"token_ids": ids}, {"text": text}])
    ]
    assert [answer.usage.prompt_tokens for answer in answers] == [len(ids)] * 3
    assert answers[0].tokens == answers[1].tokens == answers[2].tokens


def test_streamed_text_is_the_tokens_text_with_its_nuls(cluster):
    no_controls = dict.fromkeys(range(768, 1024), -100)
    answer = cluster.generate(text="x", max_tokens=64, seed=1, logit_bias=no_controls | {0: 7})
    assert "\0" in answer.text
    assert answer.text == cluster.call("Tokenizer/Detokenize", token_ids=answer.tokens).text


def test_choices_differ_and_a_seed_repeats_them(cluster, judge):
    request = {"token_ids": prompt_of(40), "max_tokens": 6, "n": 3, "seed": 5, "ignore_eos": True}
    first = cluster.generate(**request, logprobs=0)
    judge.assert_same(request, first)
    choices = [first.choice(i).tokens for i in range(3)]
    assert len(set(map(tuple, choices))) == 3
    assert [first.choice(i).finish_reason for i in range(3)] == [LENGTH] * 3
    assert first.usage.completion_tokens == 18


def test_more_choices_than_a_worker_runs_at_once(launch):
    server = launch.serve("--max-num-seqs=3", "--disaggregate-above=0")
    answer = server.generate(text="hello", max_tokens=3, n=20, prompt_logprobs=0, ignore_eos=True)
    assert [len(answer.choice(i).tokens) for i in range(20)] == [3] * 20
    assert len(answer.prompt_logprobs) == answer.usage.prompt_tokens - 1
    server.wait_until_idle()


def test_prompt_scores_agree_with_generation(cluster, judge):
    prompt = prompt_of(50, 3)
    drawn = cluster.generate(token_ids=prompt, max_tokens=5, logprobs=3, **GREEDY)
    for entry in drawn.joined("logprobs"):
        assert len(entry.top_token_ids) == 3 and entry.top_token_ids[0] == entry.token_id
    scored = cluster.generate(token_ids=prompt + drawn.tokens, max_tokens=0, prompt_logprobs=1)
    assert [e.token_id for e in scored.joined("prompt_logprobs")] == prompt[1:] + drawn.tokens
    judge.assert_close(scored.prompt_logprobs[-5:], drawn.logprobs)
    assert scored.tokens == [] and scored.finish_reason == LENGTH


def test_what_stops_an_answer(cluster):
    ending = {"text": "x", "max_tokens": 9, "logit_bias": {END_OF_TURN: 100}}
    answer = cluster.generate(**ending)
    assert (answer.tokens, answer.text, answer.finish_reason) == ([END_OF_TURN], "", STOP)
    assert len(cluster.generate(**ending, min_tokens=4).tokens) == 5
    assert len(cluster.generate(**ending, ignore_eos=True).tokens) == 9

    letters = {"text": "x", "logit_bias": {ord("q"): 100}}
    assert cluster.generate(**letters, stop_token_ids=[ord("q")]).finish_reason == STOP
    answer = cluster.generate(**letters, stop=["qqq"], n=2).choice(1)
    assert (len(answer.tokens), answer.text, answer.finish_reason) == (3, "", STOP)
    answer = cluster.generate(**letters, stop=["qqq"], max_tokens=2)
    assert (answer.text, answer.finish_reason) == ("qq", LENGTH)
    cluster.wait_until_idle()


def test_an_answer_ends_where_the_context_does(launch):
    server = launch.serve("--max-model-len=64", "--disaggregate-above=0")
    assert server.call("Inference/GetModelInfo").max_model_len == 64
    for length in (50, 63):
        answer = server.generate(token_ids=prompt_of(length), **GREEDY)
        assert (len(answer.tokens), answer.finish_reason) == (64 - length, LENGTH)


def test_progress_comes_during_a_long_prefill(launch):
    server = launch.serve("--max-num-batched-tokens=128")
    answer = server.generate(token_ids=prompt_of(600), max_tokens=1, report_progress=True)
    done = [reply.progress.done_tokens for reply in answer.replies if reply.HasField("progress")]
    assert len(done) >= 3 and done == sorted(set(done)) and done[-1] <= 600


def test_pools_share_the_load_and_streams_do_not_mix(launch, judge):
    server = launch.serve("--prefill=2", "--decode=2", "--disaggregate-above=0")
    requests = [{"token_ids": prompt_of(60 + i, i), "max_tokens": 8, **GREEDY} for i in range(16)]
    with ThreadPoolExecutor(len(requests)) as pool:
        answers = list(pool.map(lambda request: server.generate(**request, logprobs=0), requests))
    for request, answer in zip(requests, answers, strict=True):
        judge.assert_same(request, answer)
    assert len({answer.timings.prefill_worker for answer in answers}) == 2
    assert len({answer.timings.decode_worker for answer in answers}) == 2
    server.wait_until_idle()
