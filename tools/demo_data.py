"""The demo model's vocabulary, and its conversations as batches of tokens."""

import itertools
import random
import re
from collections import Counter

import checkpoint
import demo_text
import numpy as np
import tiktoken
from demo_text import Turn
from numpy.typing import NDArray

SHAPE = checkpoint.Shape(layers="KKM", vocab=1280, mla_heads=1, experts=4)

# Kimi's rule for splitting text before merging.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPLIT_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)

UNSCORED = -100  # The target that torch's cross-entropy ignores.
FILLER_SENTENCES = 20_000
SENTENCE_TOKENS = {demo_text.story_sentence: 10, demo_text.noise_sentence: 15}  # On average.
FACT_TOKENS = 42  # With its question and answer.


def learn_tokens() -> list[bytes]:
    """Byte-pair merges over a sample of the conversations. Digits stay single."""
    draw = random.Random("vocabulary")
    turns = [turn for _ in range(2000) for turn in demo_text.chat_turns(draw)]
    text = "\n".join(re.sub(r"<\|\w+\|>", "\n", f"{turn.role}\n{turn.body}") for turn in turns)
    text += " ".join(demo_text.story_sentence(draw) for _ in range(3000))
    counts = Counter(re.findall(r"[ _.]?[A-Za-z]+| ?[^\s\w]+", text))
    words = [
        ([bytes([byte]) for byte in word.encode()], count)
        for word, count in counts.most_common(900)
    ]
    tokens = [bytes([byte]) for byte in range(256)]
    while len(tokens) < SHAPE.vocab - checkpoint.CONTROL_COUNT:
        pairs: Counter[bytes] = Counter()
        for parts, count in words:
            for left, right in itertools.pairwise(parts):
                pairs[left + right] += count
        merged = pairs.most_common(1)[0][0]
        if merged not in tokens:
            tokens.append(merged)
        for parts, _ in words:
            for at in reversed(range(len(parts) - 1)):
                if at + 1 < len(parts) and parts[at] + parts[at + 1] == merged:
                    parts[at : at + 2] = [merged]
    return tokens


class Corpus:
    def __init__(self, tokens: list[bytes]) -> None:
        self.encoding = tiktoken.Encoding(
            "demo",
            pat_str=SPLIT_PATTERN,
            mergeable_ranks={token: rank for rank, token in enumerate(tokens)},
            special_tokens={name: SHAPE.control_id(name) for name in checkpoint.CONTROL_TOKENS},
        )
        draw = random.Random("filler")
        self.filler = {
            make: [make(draw) for _ in range(FILLER_SENTENCES)] for make in SENTENCE_TOKENS
        }

    def opening(self, role: str) -> list[int]:
        opener = role if role in ("user", "assistant") else "system"
        return self.encoding.encode(f"<|im_{opener}|>{role}<|im_middle|>", allowed_special="all")

    def encode(self, turns: list[Turn]) -> tuple[list[int], list[int]]:
        """The tokens, and the same with all but the assistant's own UNSCORED."""
        tokens: list[int] = []
        scored: list[int] = []
        for turn in turns:
            opening = self.opening(turn.role)
            body = self.encoding.encode(turn.body + "<|im_end|>", allowed_special="all")
            tokens += opening + body
            scored += [UNSCORED] * len(opening)
            scored += body if turn.role == "assistant" else [UNSCORED] * len(body)
        return tokens, scored

    def _recall(self, draw: random.Random, length: int) -> list[Turn]:
        most_facts = min(8, length // FACT_TOKENS)
        room = (length - most_facts * FACT_TOKENS * 0.7) * draw.uniform(0.1, 1.0) ** 0.5
        noisy = draw.choice([0.0, 0.0, draw.random(), 1.0])
        filler = []
        for (make, tokens), share in zip(SENTENCE_TOKENS.items(), (1 - noisy, noisy), strict=True):
            filler += draw.choices(self.filler[make], k=int(room * share / tokens))
        draw.shuffle(filler)
        return demo_text.recall_turns(draw, filler, most_facts)

    def batch(self, seed: str, kind: str, rows: int, length: int) -> NDArray[np.int64]:
        """[inputs, targets][rows][length] of "chat" or "recall" conversations, cut to fit."""
        draw = random.Random(seed)
        batch = np.zeros((2, rows, length), dtype=np.int64)
        batch[1] = UNSCORED
        for row in range(rows):
            turns = demo_text.chat_turns(draw) if kind == "chat" else self._recall(draw, length)
            tokens, scored = self.encode(turns)
            count = min(length, len(tokens) - 1)
            batch[:, row, :count] = tokens[:count], scored[1 : count + 1]
        return batch
