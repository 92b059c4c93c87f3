"""Times a mixture-of-experts block built on torch._grouped_mm, after checking it against float64.

Needs torch. Prints lines of JSON under the names that bench_moe uses. Like ours, the block includes
the norm, the router, the shared expert and the residual sum.
"""

import sys
from dataclasses import dataclass

import torch
from timing import report, time_ms
from torch.nn import functional

HIDDEN = 2304
WIDTH = 1024
EXPERTS = 256
CHOSEN = 8
ROUTED_SCALE = 2.446
EPSILON = 1e-5
LAYERS = 4  # So that no weight is still in the L2 cache when it is next used.
ERROR_BOUND = 2e-2


@dataclass
class Layer:
    gain: torch.Tensor
    router: torch.Tensor
    bias: torch.Tensor
    gate_up: torch.Tensor  # The shared expert is the last.
    down: torch.Tensor


def uniform(spread: float, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, device="cuda", dtype=dtype).uniform_(-spread, spread)


def make_layer() -> Layer:
    spread = (3 / HIDDEN) ** 0.5
    return Layer(
        gain=1 + uniform(0.5, HIDDEN, dtype=torch.float32),
        router=uniform(spread, EXPERTS, HIDDEN),
        bias=uniform(0.005, EXPERTS, dtype=torch.float32),
        gate_up=uniform(spread, EXPERTS + 1, 2 * WIDTH, HIDDEN),
        down=uniform((3 / WIDTH) ** 0.5, EXPERTS + 1, HIDDEN, WIDTH),
    )


def route(layer: Layer, residual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the normed tokens, and each one's experts and their weights."""
    x = functional.rms_norm(residual, (HIDDEN,), layer.gain, EPSILON).bfloat16()
    scores = torch.mm(x, layer.router.T, out_dtype=torch.float32).sigmoid()
    experts = (scores + layer.bias).topk(CHOSEN, sorted=False).indices
    weights = scores.gather(1, experts)
    weights = weights * (ROUTED_SCALE / weights.sum(1, keepdim=True))
    experts = functional.pad(experts, (0, 1), value=EXPERTS)
    return x, experts, functional.pad(weights, (0, 1), value=1)


def swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    return functional.silu(gate_up[..., :WIDTH]) * gate_up[..., WIDTH:]


def block(layer: Layer, residual: torch.Tensor) -> torch.Tensor:
    x, experts, weights = route(layer, residual)
    in_order, picks = experts.flatten().sort()
    numbers = torch.arange(EXPERTS + 1, device="cuda")
    ends = torch.searchsorted(in_order, numbers, right=True, out_int32=True)
    gate_up = torch._grouped_mm(x[picks // (CHOSEN + 1)], layer.gate_up.mT, ends)
    outputs = torch._grouped_mm(swiglu(gate_up), layer.down.mT, ends)
    by_token = outputs[picks.argsort()].view(-1, CHOSEN + 1, HIDDEN)
    return residual + torch.bmm(weights.bfloat16()[:, None], by_token)[:, 0]


def last_token_error(layer: Layer, residual: torch.Tensor) -> float:
    x, experts, weights = (part[-1] for part in route(layer, residual))
    activations = swiglu(layer.gate_up[experts].double() @ x.double())
    wanted = weights.double() @ (layer.down[experts].double() @ activations[..., None])[..., 0]
    got = (block(layer, residual) - residual)[-1]
    return float((got - wanted).norm() / wanted.norm())


def measure(layers: list[Layer], tokens: int) -> None:
    residuals = uniform(1, LAYERS, tokens, HIDDEN, dtype=torch.float32)
    name = f"moe_{tokens}"
    chosen = (route(layers[i], residuals[i])[1].flatten() for i in range(LAYERS))
    hit = sum(int(experts.bincount()[:EXPERTS].count_nonzero()) for experts in chosen)
    print(f"{name}: {hit / LAYERS:.1f} experts hit", file=sys.stderr)
    error = last_token_error(layers[0], residuals[0])
    ms = time_ms(lambda i: block(layers[i], residuals[i]), LAYERS)
    report(name, "torch._grouped_mm", ms, error, ERROR_BOUND)


def main() -> None:
    torch.manual_seed(0)
    layers = [make_layer() for _ in range(LAYERS)]
    for tokens in (1, 64, 8192):
        measure(layers, tokens)


if __name__ == "__main__":
    main()
