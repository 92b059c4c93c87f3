"""One client of the soak: the things that it does, and the answers that it keeps for the judge."""

import json
import random
import socket
import struct
import time
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

import grpc
import web
from client import LENGTH, Answer, Client, prompt_of, refused, wait_until

SAMPLED = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "logprobs": 0, "ignore_eos": True}
SHARED_TOKENS = [40, 270, 600]
ENDLESS_TOKENS = 2000
BAD_FIELDS = [{"n": 129}, {"temperature": -1}, {"max_tokens": 100_000}, {"top_p": 1.5}]


@dataclass
class Finished:
    prompt: list[int]  # With its context's tokens.
    options: dict
    answer: Answer


def http_answer(bodies: list[dict], chat: bool) -> Answer:
    """A reply, or a stream's events, in the form that gRPC gives."""
    replies = []
    for choice in (choice for body in bodies for choice in body["choices"]):
        found = choice.get("logprobs") or {}
        if chat:
            logprobs = [entry["logprob"] for entry in found.get("content", [])]
        else:
            logprobs = found.get("token_logprobs", [])
        reply = SimpleNamespace(
            index=choice["index"],
            token_ids=choice.get("token_ids") or [],
            logprobs=[SimpleNamespace(logprob=each) for each in logprobs],
            finish_reason=LENGTH if choice["finish_reason"] == "length" else None,
        )
        replies.append(reply)
    return Answer(replies)


class User:
    def __init__(self, server, name: str):
        self.server = server
        self.name = name
        self.rng = random.Random(name)
        self.client = Client(server.build, server.grpc, server.http)  # Connections come and go.
        self.counts = Counter()
        self.finished: list[Finished] = []

    def act_until(self, calm) -> None:
        weights = {
            self.grpc_answer: 6,
            self.http_answer: 4,
            self.chat: 2,
            self.cancel: 4,
            self.hang_up: 4,
            self.bad_request: 6,
            self.scrape: 3,
            self.context_life: 1,
            self.expiring_context: 1,
        }
        with self.client.channel:
            while not calm.is_set():
                (action,) = self.rng.choices(list(weights), list(weights.values()))
                action()
                self.counts[action.__name__] += 1
                calm.wait(self.rng.random() * 0.1)

    def new_tokens(self, most: int) -> list[int]:
        return prompt_of(self.rng.randint(1, most), self.rng.random())

    def prompt(self) -> list[int]:
        (own,) = self.rng.choices([30, 200, 2000], [30, 9, 1])
        shared = self.rng.choice(SHARED_TOKENS) if self.rng.random() < 0.3 else 0
        return prompt_of(shared, shared) + self.new_tokens(own)

    def options(self) -> dict:
        return SAMPLED | {
            "seed": self.rng.randrange(1 << 30),
            "n": self.rng.choice([1, 1, 1, 1, 2, 3]),
            "max_tokens": self.rng.choice([1, 2, 10, 10, 30, 100]),
        }

    def ask(self, prompt: list[int], context: str = "", kept=()) -> None:
        options = self.options()
        answer = self.client.generate(token_ids=prompt, context=context, **options)
        self.finished.append(Finished([*kept, *prompt], options, answer))

    def grpc_answer(self) -> None:
        self.ask(self.prompt())
        if self.rng.random() < 0.2:  # A second turn.
            last = self.finished[-1]
            self.ask(last.prompt + last.answer.choice(0).tokens + self.new_tokens(10))

    def post(self, path: str, **body) -> list[dict]:
        body |= {"return_token_ids": True, "stream": self.rng.random() < 0.5}
        if not body["stream"]:
            return [web.post(self.server, path, **body)]
        with web.connect(self.server) as connection:
            connection.sendall(web.completion_bytes(path, **body))
            lines = web.read_response(connection).read().split(b"\n")
        events = [line.removeprefix(b"data: ") for line in lines if line.startswith(b"data: ")]
        assert events[-1:] == [b"[DONE]"], lines[-4:]
        return list(map(json.loads, events[:-1]))

    def http_answer(self) -> None:
        prompt, options = self.prompt(), self.options()
        bodies = self.post("/v1/completions", prompt=prompt, **options)
        self.finished.append(Finished(prompt, options, http_answer(bodies, chat=False)))

    def chat(self) -> None:
        messages = [{"role": "user", "content": f"삼겹살 {self.rng.random()}"}]
        options = self.options()
        bodies = self.post(
            "/v1/chat/completions", messages=messages, **options | {"logprobs": True}
        )
        prompt = list(self.client.call("Tokenizer/Tokenize", messages=messages).token_ids)
        self.finished.append(Finished(prompt, options, http_answer(bodies, chat=True)))

    def endless(self) -> dict:
        return self.options() | {"max_tokens": ENDLESS_TOKENS}

    def patience_s(self) -> float:
        return self.rng.random() * self.rng.choice([0.005, 0.1])

    def cancel(self) -> None:
        request = {"token_ids": self.prompt(), **self.endless()}
        if self.rng.random() < 0.3:
            reader = self.client.begin(timeout=self.patience_s(), **request).wait()
        else:
            reader = self.client.begin(**request)
            time.sleep(self.patience_s())
            reader.cancel()
        ours = ("CANCELLED", "DEADLINE_EXCEEDED")
        assert reader.error is None or reader.error.code().name in ours, reader.error

    def hang_up(self) -> None:
        stream = self.rng.random() < 0.5
        data = web.completion_bytes(prompt=self.prompt(), stream=stream, **self.endless())
        with web.connect(self.server) as connection:
            cut = self.rng.random() < 0.2
            connection.sendall(data[: self.rng.randrange(len(data))] if cut else data)
            time.sleep(self.patience_s())
            if self.rng.random() < 0.5:  # With a reset.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def bad_request(self) -> None:
        prompt, fields = self.prompt(), self.rng.choice(BAD_FIELDS)
        with refused("INVALID_ARGUMENT", ""):
            self.client.generate(token_ids=prompt, **fields)
        with refused("NOT_FOUND", "absent"):
            self.client.generate(token_ids=prompt, context="absent")
        for body in ({"prompt": prompt, **fields}, json.dumps({"prompt": prompt})[:-1]):
            assert web.send(self.server, "POST", "/v1/completions", body)[0] == 400
        assert web.send(self.server, "GET", f"/{self.rng.random()}")[0] == 404

    def scrape(self) -> None:
        assert self.client.metric("deltad_digest_failures_total") == 0
        assert web.send(self.server, "GET", "/health")[0] == 200 and self.client.is_serving()

    def on_context(self, method: str, done_already: str = "", **fields) -> None:
        """A call that meets a lost worker says UNAVAILABLE, and may have taken effect."""
        retried = False

        def attempt() -> bool:
            nonlocal retried
            try:
                self.client.call(f"Contexts/{method}", **fields)
            except grpc.RpcError as error:
                if error.code().name != "UNAVAILABLE":
                    assert retried and error.code().name == done_already, (method, fields, error)
                    return True
                self.counts[f"{method} calls retried"] += not retried
                retried = True
                return False
            return True

        wait_until(attempt, f"{method} of {fields}")

    def context_life(self) -> None:
        name = f"{self.name}-{self.rng.random()}"
        fork, tokens, more = f"{name}-fork", self.prompt(), self.new_tokens(20)
        self.client.call("Contexts/Create", name=name, token_ids=tokens)
        self.client.call("Contexts/Create", name=fork, parent=name, token_ids=more)
        self.ask(self.new_tokens(10), name, tokens)
        self.on_context("Delete", "NOT_FOUND", name=name)
        self.on_context("Save", name=fork)
        self.on_context("Delete", "NOT_FOUND", name=fork, keep_saved=True)
        self.on_context("Restore", "ALREADY_EXISTS", name=fork)
        self.on_context("List")
        self.ask(self.new_tokens(10), fork, tokens + more)
        self.on_context("Delete", "NOT_FOUND", name=fork)

    def expiring_context(self) -> None:
        name = f"{self.name}-{self.rng.random()}"
        body = {"name": name, "prompt": self.new_tokens(60), "ttl_seconds": 0.5}
        web.post(self.server, "/v1/contexts", **body)
