"""Log-probabilities from transformers' KimiLinearForCausalLM, which deltad is judged against."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import KimiLinearForCausalLM

# Around the convolution's reach, a KDA chunk and a page.
PROMPT_LENGTHS = (1, 2, 3, 4, 17, 63, 64, 65, 130, 255, 256, 257, 520)
ANSWER_TOKENS = 6
ALTERNATIVES = 3


def load(folder: Path, dtype: torch.dtype, device: str = "cpu") -> torch.nn.Module:
    loaded: Any = KimiLinearForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        device_map=None if device == "cpu" else device,
        experts_implementation="eager",
        output_loading_info=True,
    )
    model: torch.nn.Module = loaded[0]
    report = loaded[1]
    if any(report.values()):
        raise ValueError(f"transformers does not take {folder} as it is: {report}")
    return model.requires_grad_(False)


def random_sequences(vocab: int, seed: int) -> list[list[int]]:
    """Prompts, each with an answer that repeats one token, so that a logit bias can force it."""
    draw = random.Random(seed)
    return [
        draw.choices(range(vocab), k=length) + [draw.randrange(vocab)] * ANSWER_TOKENS
        for length in PROMPT_LENGTHS
    ]


def predict(model: torch.nn.Module, tokens: Sequence[int]) -> torch.Tensor:
    """Line i is the distribution of tokens[i + 1]."""
    ids = torch.tensor([tokens[:-1]], device=next(model.parameters()).device)
    logits: torch.Tensor = model(ids, use_cache=False).logits[0]
    return logits.float().log_softmax(-1)


def _rounded(values: torch.Tensor) -> list[float]:
    return [round(value, 5) for value in values.flatten().tolist()]


def _summary(prompt: list[torch.Tensor], answer: list[torch.Tensor]) -> dict[str, float]:
    in_prompts, in_answers = (torch.cat(errors).flatten().abs() for errors in (prompt, answer))
    everywhere = torch.cat([in_prompts, in_answers])
    figures = {
        "prompt_median": in_prompts.median(),
        "answer_median": in_answers.median(),
        "mean": everywhere.mean(),
        "max": everywhere.max(),
    }
    return {name: round(figure.item(), 5) for name, figure in figures.items()}


def golden(
    sequences: Sequence[Sequence[int]], exact: Sequence[torch.Tensor], rough: Sequence[torch.Tensor]
) -> dict[str, Any]:
    """The float32 predictions that the tests ask about, and the bfloat16 run's errors in them."""
    listed = []
    prompt_errors = []
    answer_errors = []
    for tokens, lines, rough_lines in zip(sequences, exact, rough, strict=True):
        following = torch.tensor(tokens[1:], device=lines.device)[:, None]
        prompt, answer = slice(-ANSWER_TOKENS), slice(-ANSWER_TOKENS, None)
        asked = torch.cat([following[answer], lines[answer].topk(ALTERNATIVES).indices], dim=1)
        errors = rough_lines - lines
        prompt_errors.append(errors[prompt].gather(1, following[prompt]))
        answer_errors.append(errors[answer].gather(1, asked))
        listed.append(
            {
                "prompt": tokens[prompt],
                "prompt_logprobs": _rounded(lines[prompt].gather(1, following[prompt])),
                "answer_token": tokens[-1],
                "answer_ids": asked.tolist(),
                "answer_logprobs": _rounded(lines[answer].gather(1, asked)),
            }
        )
    return {"bf16_error": _summary(prompt_errors, answer_errors), "sequences": listed}
