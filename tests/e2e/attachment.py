"""Plays the coordinator to one worker, over proto/worker.proto."""

import collections
import contextlib
import itertools
import queue
import random
import threading
from dataclasses import dataclass, field

import grpc
from client import PATIENCE_S, Client, wait_until

DROP, SAVE, RESTORE, ERASE, LIST_SAVED = range(1, 6)
GREEDY = {"top_p": 1, "repetition_penalty": 1}


def prompt_of(length: int, seed: int = 0) -> list[int]:
    """Ordinary tokens of a checkpoint with 1,024."""
    chance = random.Random(seed)
    return [int(chance.random() * 768) for _ in range(length)]


@dataclass
class Sequence:
    id: int
    events: dict = field(default_factory=lambda: collections.defaultdict(list))

    def wait_for(self, kind: str):
        """The first event of that kind, which must come before the end."""
        wait_until(lambda: self.events[kind] or self.events["ended"], kind)
        assert self.events[kind], self.events["ended"]
        return self.events[kind][0]

    def result(self) -> list[tuple[int, float]]:
        """Its tokens and their log-probabilities, once it has finished."""
        assert self.wait_for("ended").status == 0, self.events["ended"]
        return [(token.token, token.logprob) for token in self.events["token"]]


class Attachment(Client):
    def __init__(self, build, address: str):
        super().__init__(build, address)
        self.ids = itertools.count(1)
        self.sequences = {0: Sequence(0)}
        self.outbox = queue.Queue()
        self.batch = None
        call = self.channel.stream_stream(
            "/deltad.worker.Worker/Attach",
            self.message("deltad.worker.Commands").SerializeToString,
            self.message("deltad.worker.Events").FromString,
        )
        self.call_in_progress = call(iter(self.outbox.get, None))
        threading.Thread(target=self.listen, daemon=True).start()
        self.hello = self.sequences[0].wait_for("hello")

    def listen(self) -> None:
        try:
            for batch in self.call_in_progress:
                for event in batch.events:
                    kind = event.WhichOneof("kind")
                    self.sequences[event.id].events[kind].append(getattr(event, kind))
        except grpc.RpcError:
            self.outbox.put(None)

    @property
    def load(self):
        self.sequences[0].wait_for("load")
        return self.sequences[0].events["load"][-1]

    def wait_until_idle(self) -> None:
        def is_idle():
            load = self.load
            return not (load.running or load.waiting or load.used_slots or load.used_pages)

        wait_until(is_idle, "the pools to empty")

    def send(self, **command) -> None:
        if self.batch is None:
            self.outbox.put(self.message("deltad.worker.Commands")(commands=[command]))
        else:
            self.batch.commands.add(**command)

    @contextlib.contextmanager
    def together(self):
        """Commands sent in here reach the worker at one moment."""
        self.batch = self.message("deltad.worker.Commands")()
        yield
        self.outbox.put(self.batch)
        self.batch = None

    def new_sequence(self) -> Sequence:
        sequence = Sequence(next(self.ids))
        self.sequences[sequence.id] = sequence
        return sequence

    def run(self, prompt, max_tokens=0, *, sampling=None, output=(), **fields) -> Sequence:
        sequence = self.new_sequence()
        run = {
            "prompt": prompt,
            "sequences": [{"id": sequence.id, "seed": 7, "output": output}],
            "sampling": {**GREEDY, "max_tokens": max_tokens, **(sampling or {})},
        }
        self.send(run=run | fields)
        return sequence

    def keep(self, name: str, prompt, **fields) -> Sequence:
        sequence = self.run(prompt, hold=True, keep={"name": name}, **fields)
        sequence.result()
        return sequence

    def context(self, verb: int, name: str, owner: bytes = b"", **fields):
        sequence = self.new_sequence()
        context = {"name": name, "owner": owner}
        self.send(context={"id": sequence.id, "verb": verb, "context": context, **fields})
        return sequence.wait_for("context_reply")

    def lend(self, **fields) -> list:
        """Plays a peer instead: one request on a Lend call, and all of its replies."""
        request = self.message("deltad.worker.LendRequest")
        reply = self.message("deltad.worker.LendReply")
        call = self.channel.stream_stream(
            "/deltad.worker.Worker/Lend", request.SerializeToString, reply.FromString
        )
        return list(call(iter([request(**fields)]), timeout=PATIENCE_S))


def attach(launch, *flags, role="both", **options) -> Attachment:
    """Starts a worker, which is the result's `process`."""
    worker = launch.worker(role, "--grace-period=0", *flags, **options)
    attachment = Attachment(launch.build, worker.address)
    attachment.process = worker
    return attachment
