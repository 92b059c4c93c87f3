"""A plain grpcio client. Its messages come from the descriptors that the build wrote."""

import functools
import random
import re
import threading
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

PATIENCE_S = 120  # Only a failing test waits this long.
STOP, LENGTH, TOOL_CALLS = 1, 2, 3
SERVING, NOT_SERVING = 1, 2
GREEDY = {"temperature": 0, "ignore_eos": True}


def prompt_of(length: int, seed: int = 0) -> list[int]:
    """Ordinary tokens of the seeded checkpoint."""
    return random.Random(seed).choices(range(768), k=length)


@contextmanager
def refused(code: str, cause: str):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code().name == code, caught.value
    assert re.search(cause, caught.value.details()), caught.value


def wait_until(condition, what: str):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


@functools.cache
def load_descriptors(build: Path) -> descriptor_pool.DescriptorPool:
    pool = descriptor_pool.DescriptorPool()
    data = (build / "descriptors.pb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(data).file:
        pool.Add(file)
    return pool


@dataclass
class Answer:
    """A stream's replies, joined."""

    replies: list

    def choice(self, index: int) -> "Answer":
        return Answer([reply for reply in self.replies if reply.index == index])

    def joined(self, field: str) -> list:
        return [item for reply in self.replies for item in getattr(reply, field)]

    @property
    def tokens(self) -> list[int]:
        return self.joined("token_ids")

    @property
    def text(self) -> str:
        return "".join(reply.text for reply in self.replies)

    @property
    def logprobs(self) -> list[float]:
        return [entry.logprob for entry in self.joined("logprobs")]

    @property
    def prompt_logprobs(self) -> list[float]:
        return [entry.logprob for entry in self.joined("prompt_logprobs")]

    @property
    def finish_reason(self) -> int:
        return self.replies[-1].finish_reason

    @property
    def usage(self):
        return self.replies[-1].usage

    @property
    def timings(self):
        return self.replies[-1].timings


class Reader(Answer):
    """An answer that grows in the background."""

    def __init__(self, call):
        super().__init__([])
        self.call = call
        self.error = None
        self.thread = threading.Thread(target=self.read, daemon=True)
        self.thread.start()

    def read(self) -> None:
        try:
            for reply in self.call:
                self.replies.append(reply)
        except grpc.RpcError as error:
            self.error = error

    def wait_for_more(self, count: int) -> None:
        goal = len(self.replies) + count
        wait_until(lambda: len(self.replies) >= goal or not self.thread.is_alive(), "replies")
        assert len(self.replies) >= goal, self.error

    def wait(self) -> "Reader":
        self.thread.join()
        return self

    def cancel(self) -> "Reader":
        self.call.cancel()
        return self.wait()


class Client:
    def __init__(self, build: Path, address: str, http: str = "", credentials=None):
        self.pool = load_descriptors(build)
        self.grpc = address
        self.http = http  # A URL with no trailing slash.
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
        self.channel = (
            grpc.secure_channel(address, credentials, options)
            if credentials
            else grpc.insecure_channel(address, options)
        )

    def message(self, name: str):
        return message_factory.GetMessageClass(self.pool.FindMessageTypeByName(name))

    def call(self, method: str, /, *, key=None, timeout=PATIENCE_S, **fields):
        """Calls "Service/Method" of deltad.v1, or a method with its package's name."""
        service, name = method.split("/")
        service = service if "." in service else f"deltad.v1.{service}"
        described = self.pool.FindServiceByName(service).methods_by_name[name]
        request = self.message(described.input_type.full_name)
        reply = self.message(described.output_type.full_name)
        kind = self.channel.unary_stream if described.server_streaming else self.channel.unary_unary
        stub = kind(f"/{service}/{name}", request.SerializeToString, reply.FromString)
        metadata = [("authorization", f"Bearer {key}")] if key else []
        return stub(request(**fields), timeout=timeout, metadata=metadata)

    def stream(self, **fields):
        return self.call("Inference/Generate", **fields)

    def generate(self, **fields) -> Answer:
        return Answer(list(self.stream(**fields)))

    def begin(self, **fields) -> Reader:
        return Reader(self.stream(**fields))

    def is_serving(self) -> bool:
        return self.call("grpc.health.v1.Health/Check").status == SERVING

    def workers(self, role: str | None = None, **options) -> list:
        found = self.call("Admin/ListWorkers", **options).workers
        return [worker for worker in found if role in (None, worker.role)]

    def wait_for_workers(self, count: int) -> None:
        wait_until(
            lambda: [worker.state for worker in self.workers()] == ["ready"] * count,
            f"{count} workers",
        )

    def wait_until_idle(self) -> None:
        """Every pool is back at its start."""
        wait_until(
            lambda: (
                not any(
                    w.running or w.waiting or w.used_slots or w.used_pages for w in self.workers()
                )
            ),
            "the pools to empty",
        )

    def metrics_page(self) -> str:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.http}/metrics", timeout=PATIENCE_S) as page:
            return page.read().decode()

    def metric(self, name: str) -> float:
        """The sum of its samples."""
        samples = re.findall(rf"^{re.escape(name)}{{.*}} (\S+)$", self.metrics_page(), re.MULTILINE)
        return sum(map(float, samples))
