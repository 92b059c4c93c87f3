"""Times flash-linear-attention's KDA kernels, after checking them against the recurrence.

Needs torch and fla-core. Prints lines of JSON under the names that bench_kda uses. The peer is
given less to do: no convolution, no gate products and no output norm.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from fla.ops.kda import chunk_kda, fused_recurrent_kda
from timing import report, time_ms
from torch.nn import functional

HEADS = 32
DIM = 128
CHECKED_TOKENS = 256
ERROR_BOUND = 2e-2
TIMED_CALLS = 10

Kernel = Callable[..., tuple[torch.Tensor, torch.Tensor]]


@dataclass
class Inputs:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    gate: torch.Tensor
    beta: torch.Tensor
    a_log: torch.Tensor
    dt_bias: torch.Tensor
    state: torch.Tensor


def make_inputs(rows: int, tokens: int) -> Inputs:
    def uniform(mean: float, spread: float, *shape: int) -> torch.Tensor:
        return torch.empty(shape, device="cuda").uniform_(mean - spread, mean + spread)

    q, k, v, gate = (uniform(0, 2, rows, tokens, HEADS, DIM).bfloat16() for _ in range(4))
    return Inputs(
        q,
        k,
        v,
        gate,
        beta=uniform(0, 2, rows, tokens, HEADS).sigmoid(),
        a_log=uniform(1.3, 4, HEADS),
        dt_bias=uniform(-5, 11, HEADS * DIM),
        state=uniform(0, 0.3, rows, HEADS, DIM, DIM),
    )


def recurrence(x: Inputs, tokens: int) -> torch.Tensor:
    state = x.state.double()
    outputs = []
    for t in range(tokens):
        q = functional.normalize(x.q[:, t].double(), dim=-1) * DIM**-0.5
        k = functional.normalize(x.k[:, t].double(), dim=-1)
        step = functional.softplus(x.gate[:, t].double() + x.dt_bias.view(HEADS, DIM))
        state = state * torch.exp(-x.a_log.exp()[:, None] * step)[..., None]
        change = x.beta[:, t, :, None] * (x.v[:, t] - (k[..., None] * state).sum(-2))
        state = state + k[..., None] * change[..., None, :]
        outputs.append((q[..., None] * state).sum(-2))
    return torch.stack(outputs, dim=1)


def measure(name: str, kernel: Kernel, rows: int, tokens: int) -> None:
    x = make_inputs(rows, tokens)

    def call() -> torch.Tensor:
        return kernel(
            x.q,
            x.k,
            x.v,
            x.gate,
            x.beta,
            A_log=x.a_log,
            dt_bias=x.dt_bias,
            initial_state=x.state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
        )[0]

    checked = min(tokens, CHECKED_TOKENS)
    wanted = recurrence(x, checked)
    error = float((call()[:, :checked] - wanted).norm() / wanted.norm())
    report(name, "FLA", time_ms(lambda _: call(), TIMED_CALLS), error, ERROR_BOUND)


def main() -> None:
    torch.manual_seed(0)
    with torch.no_grad():
        measure("kda_decode_256", fused_recurrent_kda, 256, 1)
        measure("kda_prefill_8k", chunk_kda, 1, 8192)
        measure("kda_prefill_64k", chunk_kda, 1, 65536)


if __name__ == "__main__":
    main()
