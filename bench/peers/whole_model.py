"""Times transformers' KimiLinearForCausalLM with seeded weights, from a folder with a config.json.

It uses FLA's kernels where fla-core is installed. Prints lines of JSON under the names that
serving.py uses.
"""

import statistics
import sys
import time
from typing import Any

import timing
import torch
from transformers import AutoConfig, AutoModelForCausalLM

# Of a decoded token's logits against a prefill's, in bf16, with near ties in the routers.
ERROR_BOUND = 0.1


def seeded_model(folder: str) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = model.to_empty(device="cuda").eval().requires_grad_(False)
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        # As in deltad's synthetic weights, the embedding dominates, so that routing spreads out.
        spread = 1 if "embed" in name else 0.002 if "o_proj" in name or "down" in name else 0.02
        tensor.normal_(1 if "norm" in name else 0, 0 if "bias" in name else spread)
    return model


def timed(model: Any, tokens: torch.Tensor, cache: Any = None) -> tuple[Any, float]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
    torch.cuda.synchronize()
    return output, (time.perf_counter() - start) * 1e3


def main() -> None:
    model = seeded_model(sys.argv[1])
    tokens = torch.randint(model.config.vocab_size, (1, 8192), device="cuda")
    output, _ = timed(model, tokens[:, :4088])
    steps_ms = []
    for position in range(4088, 4096):
        output, ms = timed(model, tokens[:, position : position + 1], output.past_key_values)
        steps_ms.append(ms)
    whole = timed(model, tokens[:, :4096])[0].logits.float()
    error = ((output.logits - whole).norm() / whole.norm()).item()
    timing.report("decode_4k", "transformers", statistics.median(steps_ms), error, ERROR_BOUND)
    prefill_ms = statistics.median(timed(model, tokens)[1] for _ in range(3))
    timing.report("prefill_8k", "transformers", prefill_ms, error, ERROR_BOUND)


if __name__ == "__main__":
    main()
