"""Compares answers with what one worker with no cache makes of the same tokens."""

import pytest
from client import Answer, Client


class Judge:
    def __init__(self, server: Client, device: str):
        self.server = server
        # A GPU rounds differently with each batch shape, so near ties may fall either way.
        self.exact = device == "cpu"
        self.tolerance = 0.05 if self.exact else 0.2

    def assert_close(self, logprobs: list[float], expected: list[float]) -> None:
        assert logprobs == pytest.approx(expected, abs=self.tolerance)

    def score(self, tokens: list[int]) -> list[float]:
        scored = self.server.generate(token_ids=tokens, max_tokens=0, prompt_logprobs=0)
        return scored.prompt_logprobs

    def assert_whole(self, prompt: list[int], answer: Answer, choices: int = 1) -> None:
        """A token that was lost, repeated or drawn from a wrong state changes the later scores."""
        for choice in map(answer.choice, range(choices)):
            assert choice.tokens
            expected = self.score(prompt + choice.tokens)[len(prompt) - 1 :]
            self.assert_close(choice.logprobs, expected)

    def assert_same(self, request: dict, answer: Answer) -> None:
        """The answer, which may have been cut short, is whole and has the cold run's tokens."""
        choices = [answer.choice(index).tokens for index in range(request.get("n", 1))]
        self.assert_whole(request["token_ids"], answer, len(choices))
        if self.exact:
            expected = self.server.generate(**request | {"max_tokens": max(map(len, choices))})
            for index, tokens in enumerate(choices):
                assert tokens == expected.choice(index).tokens[: len(tokens)]
