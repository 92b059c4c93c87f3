"""State crosses real verbs: Soft-RoCE in a virtual machine, which says nothing of speed or GPUs."""

import json
import re

import pytest
from guest import LONGEST_S

PACKET_BYTES = 4096

pytestmark = pytest.mark.timeout(LONGEST_S + 60)


@pytest.fixture(scope="module")
def records(guest):
    if guest is None:
        pytest.skip("needs QEMU and Debian's kernel package")
    return guest.records()


def answer(records, name):
    return json.loads((records / f"{name}.json").read_text())


def packet_counts(records):
    return [int(line) for line in (records / "packets").read_text().split()]


def test_the_answer_matches_shared_memory_under_yama(records):
    shm, rdma = answer(records, "shm"), answer(records, "rdma")
    assert (shm["timings"]["transport"], rdma["timings"]["transport"]) == ("shm", "rdma")
    assert rdma["timings"]["transfer_bytes"] == shm["timings"]["transfer_bytes"] > 6e6
    assert rdma["timings"]["recoveries"] == shm["timings"]["recoveries"] == 0
    assert rdma["token_ids"] == shm["token_ids"]


def test_the_device_carried_it_on_reliable_connections(records):
    before, after, *_ = packet_counts(records)
    assert (after - before) * PACKET_BYTES >= answer(records, "rdma")["timings"]["transfer_bytes"]
    pairs = (records / "queue-pairs").read_text()
    assert len(re.findall(r"type RC state RTS .*comm ", pairs)) >= 2


def test_killing_the_source_mid_transfer_is_survived(records):
    *_, before, at_kill = packet_counts(records)
    whole = answer(records, "rdma")
    assert 0 < (at_kill - before) * PACKET_BYTES < whole["timings"]["transfer_bytes"]
    assert answer(records, "killed")["timings"]["recoveries"] >= 1
    assert answer(records, "killed")["token_ids"] == whole["token_ids"]


def test_doctor_shows_the_port_and_a_transfer(records):
    report = (records / "report").read_text()
    assert re.search(r"rxe0:1: active, Ethernet, [\d.]+ Gb/s, GID ::ffff:192.0.2.1, in use", report)
    assert " MB by rdma " in report


def test_a_low_locked_memory_limit_gets_its_remedy_before_the_weights_load(records):
    log = (records / "memlock.log").read_text()
    assert "ulimit -l" in log.splitlines()[-1]
    assert "GB of weights" not in log and "GB of weights" in (records / "rdma.log").read_text()
