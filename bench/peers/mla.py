"""Times cuDNN's causal attention at the MLA layer's shape, after checking it against float32.

Needs torch. Prints lines of JSON under the names that bench_mla uses. cuDNN gets whole keys and
values, ready made; our time also covers making them, again for every chunk of 8,192 tokens.
"""

import torch
from timing import report, time_ms
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

HEADS = 32
KEY_DIM = 192
VALUE_DIM = 128
ERROR_BOUND = 2e-2


def uniform(spread: float, tokens: int, width: int) -> torch.Tensor:
    values = torch.empty((1, tokens, HEADS, width), device="cuda", dtype=torch.bfloat16)
    return values.uniform_(-spread, spread).transpose(1, 2)


def measure(name: str, tokens: int, calls: int) -> None:
    queries = uniform(4, tokens, KEY_DIM)
    keys = uniform(3**0.5, tokens, KEY_DIM)
    values = uniform(3**0.5, tokens, VALUE_DIM)

    def call(_: int) -> torch.Tensor:
        return functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)

    scores = keys[0, -1].float() @ queries[0, -1, -1].float() / KEY_DIM**0.5
    wanted = scores.softmax(0) @ values[0, -1].float()
    error = float((call(0)[0, -1, -1] - wanted).norm() / wanted.norm())
    report(name, "cuDNN", time_ms(call, calls), error, ERROR_BOUND)


def main() -> None:
    torch.manual_seed(0)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        measure("mla_prefill_8k", 8 << 10, 14)
        measure("mla_prefill_128k", 128 << 10, 1)


if __name__ == "__main__":
    main()
