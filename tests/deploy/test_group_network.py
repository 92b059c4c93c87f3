"""Groups whose ranks share nothing but a network: each has its own namespaces and /dev/shm."""

import contextlib
import os

import accuracy
import pytest
from client import Client
from cluster import Launcher
from shell import needs, needs_root, run
from test_accuracy import golden_and_model

PORT = 50052


class Network:
    """Hosts 192.0.2.N on a bridge that has no other way out."""

    def __init__(self, cleanup: contextlib.ExitStack):
        self.cleanup = cleanup
        self.hub = self.add_namespace("hub")
        run("ip", "-n", self.hub, "link", "add", "hosts", "up", "type", "bridge")

    def add_namespace(self, label) -> str:
        name = f"deltad-{os.getpid()}-group-{label}"
        run("ip", "netns", "add", name)
        self.cleanup.callback(run, "ip", "netns", "delete", name)
        run("ip", "-n", name, "link", "set", "lo", "up")
        return name

    def add_host(self, number: int) -> list[str]:
        """Returns the command that runs a program there."""
        name = self.add_namespace(number)
        link = ["link", "add", f"host{number}", "master", "hosts", "up", "type", "veth"]
        run("ip", "-n", self.hub, *link, "peer", "name", "eth0", "netns", name)
        run("ip", "-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "eth0")
        run("ip", "-n", name, "link", "set", "eth0", "up")
        own_memory = ["sh", "-c", 'mount -t tmpfs shm /dev/shm && exec "$@"', "sh"]
        return ["ip", "netns", "exec", name, "unshare", "--ipc", *own_memory]

    def cut(self, number: int) -> None:
        run("ip", "-n", self.hub, "link", "set", f"host{number}", "down")


@pytest.fixture
def network():
    needs("ip", "unshare")
    needs_root()
    with contextlib.ExitStack() as cleanup:
        yield Network(cleanup)


def start_group(launch, network, role: str, first: int, size: int, *flags) -> list:
    flags = [*flags, "--transport=tcp", "--transport-interface=eth0", "--insecure-cluster"]
    flags += [f"--listen=0.0.0.0:{PORT}", f"--group-leader=192.0.2.{first}:{PORT + 1}"]
    return [
        launch.rank(role, "", size, rank, *flags, within=network.add_host(first + rank))
        for rank in range(size)
    ]


@pytest.mark.parametrize(
    ("split", "prefill", "decode"),
    [
        ("expert-parallel", 2, 3),
        ("expert-parallel", 4, 2),
        ("prefill-stages", 2, 1),
        ("prefill-stages", 3, 2),
    ],
)
def test_logprobs_are_within_the_error_of_bf16(build, network, tmp_path, split, prefill, decode):
    golden = golden_and_model("hybrid", tmp_path / "model")
    with Launcher(build, "cpu", tmp_path / "model", tmp_path) as launch:
        flags = ["--expert-parallel=1", f"--{split}={prefill}"]
        ranks = start_group(launch, network, "prefill", 2, prefill, *flags)
        ranks += start_group(launch, network, "decode", 2 + prefill, decode)
        for rank in ranks:
            rank.wait_for_log("ready: ")
        front = f"unix:{tmp_path}/front"
        server = launch.start(
            "--disaggregate-above=0",
            "--insecure-cluster",
            f"--grpc={front}",
            workers=[f"192.0.2.{2 + index}:{PORT}" for index in range(len(ranks))],
            within=network.add_host(1),
        )
        server.wait_until_ready()
        client = Client(build, front)
        with client.channel:
            client.wait_for_workers(len(ranks))
            assert accuracy.excesses(client, golden) == {}


def test_a_cut_link_ends_every_rank(build, network, tmp_path):
    golden_and_model("hybrid", tmp_path / "model")
    with Launcher(build, "cpu", tmp_path / "model", tmp_path) as launch:
        ranks = start_group(launch, network, "both", 2, 3, "--worker-timeout=4")
        for rank in ranks:
            rank.wait_for_log("ready: ")
        network.cut(4)
        assert [rank.wait() for rank in ranks] == [1, 1, 1]
        assert all("rank 2 has been silent" in rank.log for rank in ranks[:2])
        assert "rank 0 has been silent" in ranks[2].log
