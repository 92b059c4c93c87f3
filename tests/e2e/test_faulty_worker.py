"""What a worker sends is checked like any other input."""

import pytest
from client import wait_until
from scripted import ScriptedWorker

ABORTED, DATA_LOSS = 10, 15


@pytest.fixture
def worker(build, model):
    worker = ScriptedWorker(build, model)
    yield worker
    worker.server.stop(0)


@pytest.mark.parametrize(
    "event",
    [
        {"token": {"token": 1024}},
        {"token": {"token": 1, "top_tokens": [1] * 21, "top_logprobs": [0] * 21}},
        {"scores": {"position": -5}},
        {"cached": {"tokens": 1, "key": b"short"}},
        {"context_kept": {"tokens": [1]}},
        {"hello": {"protocol": 1}},
    ],
)
def test_a_malformed_event_costs_the_worker_its_call_and_reaches_no_client(launch, worker, event):
    server = launch.serve("--recovery-timeout=100", workers=[worker])
    reader = server.begin(text="a")
    first = worker.next_run().sequences[0].id
    worker.outbox.put([{"id": first, "token": {"token": 7}}, {"id": first, **event}])
    server.wait_for_log("lost worker .* malformed event")
    again = worker.next_run().sequences[0]
    assert again.id != first and again.output == [7]
    assert wait_until(lambda: reader.tokens, "the good token") == [7]
    reader.cancel()


def test_a_digest_that_differs_is_counted_and_the_request_is_placed_again(launch, worker):
    server = launch.serve(workers=[worker])
    reader = server.begin(text="a", max_tokens=1)
    first = worker.next_run().sequences[0].id
    events = [{"transferred": {"status": DATA_LOSS, "bytes": 9}}, {"ended": {"status": ABORTED}}]
    worker.outbox.put([{"id": first, **event} for event in events])
    worker.emit(worker.next_run().sequences[0].id, [7])
    assert reader.wait().tokens == [7] and reader.timings.recoveries == 1
    assert server.metric("deltad_digest_failures_total") == 1
    assert server.metric("deltad_transfer_bytes_total") == 0
