"""Kimi Linear's forward pass for training, in plain torch with fixed shapes, so that a whole step
can be one CUDA graph. The weights are a dictionary under their checkpoint names."""

import math

import checkpoint
import torch
import torch.nn.functional as F
from checkpoint import CONV_TAPS, HEAD_DIM, LATENT_DIM, SHARED_KEY_DIM, Shape
from torch import Tensor

CHUNK = 64

# Half a chunk of log-decays must not overflow exp. Inference has no such floor, so a penalty that
# starts short of it keeps the gates where the two agree.
DECAY_FLOOR = -2.0
DECAY_PENALTY_FROM = -1.5

Weights = dict[str, Tensor]


def initial_value(tensor: checkpoint.Tensor) -> Tensor:
    name = tensor.name
    if name.endswith(("A_log", "e_score_correction_bias")):
        return torch.zeros(tensor.shape)
    if name.endswith("norm.weight"):
        return torch.ones(tensor.shape)
    if name.endswith("dt_bias"):
        return torch.empty(tensor.shape).uniform_(-4.5, -0.5)
    if "embed_tokens" in name:
        return torch.randn(tensor.shape) * 0.5
    quiet = any(part in name for part in ("o_proj", "down_proj", "w2", "f_b_proj"))
    return torch.randn(tensor.shape) * (0.2 if quiet else 0.7) / math.sqrt(tensor.shape[-1])


def _norm(x: Tensor, gain: Tensor, epsilon: float = 1e-5) -> Tensor:
    return F.rms_norm(x, gain.shape, gain, epsilon)


def _invert_unit_lower(below: Tensor) -> Tensor:
    """(I + below)^-1 for the part under the diagonal, joining blocks of 1, 2, 4 and so on."""
    index = torch.arange(CHUNK, device=below.device)
    inverse = (index[:, None] == index).float()
    for level in range(CHUNK.bit_length() - 1):
        block = index >> level
        joining = (block[:, None] == block + 1) & (block % 2 == 0)
        inverse = inverse - inverse @ torch.where(joining, below, 0) @ inverse
    return inverse


def _delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """All are [sequences][chunks][CHUNK][width]."""
    total = g.cumsum(2)
    from_middle = total - total[:, :, CHUNK // 2, None].detach()
    rising = (k * (-from_middle).exp()).mT
    falling = from_middle.exp()
    solve = _invert_unit_lower((beta * k * falling) @ rising) * beta.mT
    decayed = total.exp()
    w = solve @ (k * decayed)
    u = solve @ v

    to_end = (k * (total[:, :, -1:] - total).exp()).mT
    carries = (torch.diag_embed(decayed[:, :, -1]) - to_end @ w).unbind(1)
    writes = (to_end @ u).unbind(1)
    states = [torch.zeros_like(writes[0])]
    for carry, write in zip(carries[:-1], writes[:-1], strict=True):
        states.append(torch.baddbmm(write, carry, states[-1]))
    entering = torch.stack(states, 1)
    return (q * decayed) @ entering + ((q * falling) @ rising).tril() @ (u - w @ entering)


def _kda(w: Weights, x: Tensor) -> tuple[Tensor, Tensor]:
    rows, length, _ = x.shape
    heads = w["A_log"].numel()

    def chunked(y: Tensor) -> Tensor:
        by_head = y.view(rows, length, heads, -1).transpose(1, 2)
        return by_head.reshape(rows * heads, length // CHUNK, CHUNK, -1)

    def convolved(part: str) -> Tensor:
        padded = F.pad(F.linear(x, w[f"{part}_proj.weight"]).mT, (CONV_TAPS - 1, 0))
        mixed = F.conv1d(padded, w[f"{part}_conv1d.weight"], groups=heads * HEAD_DIM)
        return chunked(F.silu(mixed).mT.contiguous())

    def unit(y: Tensor) -> Tensor:
        return y * torch.rsqrt(y.square().sum(-1, keepdim=True) + 1e-6)

    def low_rank(gate: str) -> Tensor:
        return F.linear(x, w[f"{gate}_b_proj.weight"] @ w[f"{gate}_a_proj.weight"])

    rate = w["A_log"].exp().expand(1, 1, heads, HEAD_DIM).reshape(-1)
    g = -rate * F.softplus(low_rank("f") + w["dt_bias"])
    read = _delta_rule(
        unit(convolved("q")) / math.sqrt(HEAD_DIM),
        unit(convolved("k")),
        convolved("v"),
        chunked(g.clamp_min(DECAY_FLOOR)),
        chunked(F.linear(x, w["b_proj.weight"]).sigmoid()),
    )
    normed = _norm(read, w["o_norm.weight"]).view(rows, heads, length, HEAD_DIM)
    gated = normed.transpose(1, 2).flatten(2) * low_rank("g").sigmoid()
    return F.linear(gated, w["o_proj.weight"]), F.relu(DECAY_PENALTY_FROM - g).square().mean()


def _mla(w: Weights, x: Tensor) -> Tensor:
    q = torch.unflatten(F.linear(x, w["q_proj.weight"]), 2, (-1, HEAD_DIM + SHARED_KEY_DIM))
    compressed = F.linear(x, w["kv_a_proj_with_mqa.weight"])
    latent = _norm(compressed[..., :LATENT_DIM], w["kv_a_layernorm.weight"], 1e-6)
    expanded = F.linear(latent, w["kv_b_proj.weight"])
    own_key, v = torch.unflatten(expanded, 2, (-1, 2, HEAD_DIM)).unbind(3)
    shared_key = compressed[:, :, None, LATENT_DIM:].expand(-1, -1, q.shape[2], -1)
    k = torch.cat([own_key, shared_key], dim=-1)
    v = F.pad(v, (0, SHARED_KEY_DIM))  # Flash attention wants equal widths.
    q, k, v = (part.transpose(1, 2).bfloat16() for part in (q, k, v))
    heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)[..., :HEAD_DIM]
    return F.linear(heads.transpose(1, 2).flatten(2).float(), w["o_proj.weight"])


def _ffn(w: Weights, x: Tensor) -> Tensor:
    hidden = F.silu(F.linear(x, w["gate_proj.weight"])) * F.linear(x, w["up_proj.weight"])
    return F.linear(hidden, w["down_proj.weight"])


def _moe(w: Weights, x: Tensor, shape: Shape) -> Tensor:
    """Runs every expert, and gives those not chosen no weight. The router's bias stays 0."""
    scores = F.linear(x, w["gate.weight"]).sigmoid()
    outranked_by = (scores[..., None, :] > scores[..., None]).sum(-1)
    shares = scores * (outranked_by < shape.experts_per_token)
    shares = shares / shares.sum(-1, keepdim=True) * checkpoint.ROUTED_SCALE

    def stacked(matrix: str, dim: int) -> Tensor:
        return torch.cat([w[f"experts.{e}.{matrix}.weight"] for e in range(shape.experts)], dim)

    hidden = F.silu(F.linear(x, stacked("w1", 0))) * F.linear(x, stacked("w3", 0))
    hidden = (torch.unflatten(hidden, 2, (shape.experts, -1)) * shares[..., None]).flatten(2)
    return F.linear(hidden, stacked("w2", 1)) + _ffn(_under(w, "shared_experts."), x)


def _under(weights: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}


def forward(weights: Weights, shape: Shape, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The logits and the penalty on fast decays. The length must be a multiple of CHUNK."""
    one_hot = tokens[..., None] == torch.arange(shape.vocab, device=tokens.device)
    h = one_hot.float() @ weights["model.embed_tokens.weight"]
    penalty = h.new_zeros(())
    for index, mixer in enumerate(shape.layers):
        layer = _under(weights, f"model.layers.{index}.")
        x = _norm(h, layer["input_layernorm.weight"])
        if mixer == "K":
            mixed, layer_penalty = _kda(_under(layer, "self_attn."), x)
            penalty = penalty + layer_penalty
        else:
            mixed = _mla(_under(layer, "self_attn."), x)
        h = h + mixed
        x = _norm(h, layer["post_attention_layernorm.weight"])
        if index < shape.dense_layers:
            h = h + _ffn(_under(layer, "mlp."), x)
        else:
            h = h + _moe(_under(layer, "block_sparse_moe."), x, shape)
    return F.linear(_norm(h, weights["model.norm.weight"]), weights["lm_head.weight"]), penalty
