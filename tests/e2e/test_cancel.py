"""However a client leaves, its work ends and the pools return to their start."""

import random
import signal
import time

import checkpoint
import grpc
import make_checkpoint
import pytest
from client import GREEDY, PATIENCE_S, prompt_of, refused, wait_until


@pytest.fixture(scope="module")
def pair(module_launch):
    flags = ["--max-num-seqs=2", "--max-num-batched-tokens=64"]
    prefill = module_launch.worker("prefill", *flags)
    decode = module_launch.worker("decode", *flags)
    server = module_launch.serve(
        "--disaggregate-above=0", "--max-requests=10", workers=[prefill, decode]
    )
    return server, prefill, decode


def cancel_and_check(server, *readers, then=lambda: None):
    before = server.metric("deltad_requests_cancelled_total")
    for reader in readers:
        reader.cancel()
    wait_until(
        lambda: server.metric("deltad_requests_cancelled_total") == before + len(readers),
        "the cancellations",
    )
    then()
    assert len(server.generate(text="next", max_tokens=2, **GREEDY).tokens) == 2
    server.wait_until_idle()


def test_while_the_prefill_has_not_begun(pair):
    server, prefill, _ = pair
    prefill.signal(signal.SIGSTOP)
    reader = server.begin(token_ids=prompt_of(100), **GREEDY)
    wait_until(lambda: server.workers("decode")[0].used_slots, "the booking")
    cancel_and_check(server, reader, then=lambda: prefill.signal(signal.SIGCONT))


def test_during_the_prefill(pair):
    server, *_ = pair
    reader = server.begin(token_ids=prompt_of(30000), report_progress=True, **GREEDY)
    reader.wait_for_more(2)
    cancel_and_check(server, reader)
    assert reader.tokens == []


def test_during_the_hand_off(pair):
    server, prefill, decode = pair
    prefill.signal(signal.SIGSTOP)
    reader = server.begin(token_ids=prompt_of(100, 1), **GREEDY)
    wait_until(lambda: server.workers("decode")[0].used_slots, "the booking")
    decode.signal(signal.SIGSTOP)
    prefill.signal(signal.SIGCONT)
    wait_until(lambda: reader.tokens, "the prefill worker's token")
    cancel_and_check(server, reader, then=lambda: decode.signal(signal.SIGCONT))
    assert len(reader.tokens) == 1


def test_while_decoding_and_queueing_and_the_queue_is_bounded(pair):
    server, *_ = pair
    readers = [server.begin(token_ids=prompt_of(9, i), **GREEDY) for i in range(10)]
    wait_until(lambda: sum(len(r.replies) > 2 for r in readers) == 2, "two to decode")
    wait_until(lambda: server.metric("vllm:num_requests_waiting") == 8, "eight to wait")
    with refused("RESOURCE_EXHAUSTED", "queue is full at 10 .*--max-requests"):
        server.generate(text="one more")
    cancel_and_check(server, *readers)


def test_a_deadline(pair):
    server, *_ = pair
    with refused("DEADLINE_EXCEEDED", ""):
        server.generate(token_ids=prompt_of(30000, 2), timeout=0.5, **GREEDY)
    server.wait_until_idle()


def test_at_random_moments(pair):
    server, *_ = pair
    rng = random.Random(0)
    for i in range(100):
        call = server.stream(token_ids=prompt_of(rng.randrange(1, 80), i), n=rng.choice([1, 3]))
        time.sleep(rng.random() * 0.03)
        call.cancel()
    server.wait_until_idle()
    assert len(server.generate(text="next", max_tokens=2, **GREEDY).tokens) == 2
    server.wait_until_idle()


def test_a_client_that_never_reads_is_cut_off_and_delays_nobody(launch, tmp_path):
    cheapest = checkpoint.Shape(layers="K", kda_heads=1, dense_width=128, vocab=512)
    make_checkpoint.make(tmp_path, cheapest)
    server = launch.serve("--disaggregate-above=100", model=tmp_path)
    request = server.message("deltad.v1.GenerateRequest")(
        token_ids=[1] * 500_000, prompt_logprobs=20
    )
    options = [("grpc.enable_http_proxy", 0), ("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(server.grpc, options) as channel:
        stub = channel.unary_stream("/deltad.v1.Inference/Generate")
        unread = stub(request.SerializeToString(), timeout=2 * PATIENCE_S)
        wait_until(
            lambda: (
                server.generate(text="b", max_tokens=2, **GREEDY).tokens
                and server.metric("deltad_requests_cancelled_total")
            ),
            "the cut",
        )
        server.wait_until_idle()
        with refused("RESOURCE_EXHAUSTED", "4 MiB of replies were left unread"):
            list(unread)
