#!/usr/bin/env python3
"""Measures a served demo model's recall of unseen facts, by the length of the text."""

import argparse
import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import demo_text

STREAMS = 8


def trial(url: str, seed: int, sentences: int) -> tuple[bool, int]:
    """Whether the whole answer was right, and the prompt's length in tokens."""
    prompt, expected = demo_text.recall_trial(seed, sentences)
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 20}
    request = urllib.request.Request(
        f"{url.rstrip('/')}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request) as response:
        reply = json.load(response)
    return reply["choices"][0]["message"]["content"] == expected, reply["usage"]["prompt_tokens"]


def measure(url: str, trials: int, sentences: int) -> str:
    with ThreadPoolExecutor(STREAMS) as threads:
        results = list(threads.map(lambda seed: trial(url, seed, sentences), range(trials)))
    right, tokens = (sum(column) for column in zip(*results, strict=True))
    return f"{tokens // trials} tokens: {right} of {trials}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", type=int, nargs="+", help="each is about ten tokens")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--trials", type=int, default=100)
    arguments = parser.parse_args()
    for sentences in arguments.sentences:
        print(measure(arguments.url, arguments.trials, sentences), flush=True)


if __name__ == "__main__":
    main()
