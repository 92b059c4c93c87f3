"""A process that dies in the middle of a message blocks its peer's shared-memory queue in UCX."""

import signal
import subprocess

import pytest
from attachment import Attachment
from client import PATIENCE_S, prompt_of, wait_until
from test_failover import SAMPLED


def offers_of(peer: Attachment) -> list[bytes]:
    """In order of layers, as a worker that meets it would get them."""
    [answer] = peer.lend(pin={"fingerprint": peer.hello.fingerprint})
    return [holding.offer for holding in answer.manifest.holdings]


def die_while_sending(build, offer: bytes) -> None:
    program = build / "tests/bin/dying_sender"
    sender = subprocess.run([program], input=offer, timeout=PATIENCE_S, check=False)
    assert sender.returncode == -signal.SIGKILL


@pytest.mark.parametrize("victim", [0, 1, 2], ids=["following stage", "leading stage", "receiver"])
def test_transfers_go_on_after_a_peer_dies_while_sending(launch, build, judge, victim):
    workers = [*launch.pipeline(2, "--transport-staging"), launch.worker("decode")]
    source, receiver = (Attachment(build, workers[index].address) for index in (0, 2))
    server = launch.serve("--disaggregate-above=0", workers=workers)
    server.wait_for_workers(3)

    def answer(seed: int):
        request = {"token_ids": prompt_of(300, seed), "max_tokens": 4, **SAMPLED}
        result = server.generate(**request)
        judge.assert_whole(request["token_ids"], result)
        return result.timings

    def offer() -> bytes:
        return (offers_of(source) + offers_of(receiver))[victim]

    assert answer(0).transfer_bytes
    blocked = offer()
    die_while_sending(build, blocked)
    answer(1)  # Its first transfer fails.
    wait_until(lambda: offer() != blocked, "a new address")
    timings = answer(2)
    assert timings.transfer_bytes and not timings.recoveries
