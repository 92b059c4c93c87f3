"""FP8 experts, from a compressed-tensors checkpoint or quantized at load."""

import dataclasses

import checkpoint
import numpy as np
import pytest
from checkpoint import Tensor
from cluster import Launcher
from make_checkpoint import seeded_values, write_all_but_weights

# The dense matrices take more than one read.
SHAPE = checkpoint.Shape(layers="KM", experts=3, shared_experts=2, dense_width=33_024)
LARGEST_CODE = 0x7E


def decode(codes):
    exponent, fraction = (codes >> 3 & 15).astype(np.int32), (codes & 7) / 8
    size = np.where(exponent > 0, np.ldexp(1 + fraction, exponent - 7), fraction / 64)
    return np.where(codes & 0x80, -size, size).astype(np.float32)


def is_linear(tensor):
    return "_proj" in tensor.name or ".experts." in tensor.name


def stored(quantized, by_row=True, scale_type="BF16", shape=SHAPE):
    """One model's tensors, those that `quantized` picks as FP8. Every row has a largest code in
    each expert's share of it, and a power of two as its scale, so quantizing loses nothing."""
    tensors = {}
    for seed, tensor in enumerate(checkpoint.tensors(shape)):
        if not is_linear(tensor):
            tensors[tensor] = seeded_values(tensor, seed)
            continue
        draw = np.random.default_rng(seed)
        codes = draw.integers(1, LARGEST_CODE, tensor.shape, dtype=np.uint8)
        codes |= draw.integers(0, 2, tensor.shape, dtype=np.uint8) << 7
        codes[:, :: SHAPE.expert_width] = LARGEST_CODE
        scale_shape = (tensor.shape[0], 1) if by_row else (1,)
        scales = np.ldexp(np.float32(1), draw.integers(-14, -8, scale_shape))
        if quantized(tensor):
            tensors[dataclasses.replace(tensor, dtype="F8_E4M3")] = codes
            tensors[Tensor(f"{tensor.name}_scale", scale_shape, scale_type)] = scales
        else:
            tensors[tensor] = decode(np.arange(256))[codes] * scales
    return tensors


def write(folder, tensors, shape=SHAPE):
    write_all_but_weights(folder, shape)
    checkpoint.write_weights(folder, tensors, tensors.get)
    return folder


@pytest.mark.parametrize("by_row, scale_type", [(True, "BF16"), (False, "F32")])
def test_an_fp8_checkpoint_loads_as_its_bf16_form_quantized(loader, tmp_path, by_row, scale_type):
    write(tmp_path, stored(lambda tensor: False, by_row))
    plain, quantized = loader.fingerprint(tmp_path), loader.fingerprint(tmp_path, "fp8")
    assert plain != quantized

    input_scale = Tensor("model.layers.0.mlp.up_proj.input_scale", (1,), "F32")
    write(tmp_path, stored(is_linear, by_row, scale_type) | {input_scale: np.ones(1, np.float32)})
    assert loader.fingerprint(tmp_path) == quantized
    assert loader.fingerprint(tmp_path, "fp8") == quantized

    # No expert is quantized unless the user asks.
    write(tmp_path, stored(lambda tensor: "shared" not in tensor.name, by_row, scale_type))
    assert loader.fingerprint(tmp_path) == plain
    assert loader.fingerprint(tmp_path, "fp8") == quantized


def test_fp8_experts_answer_as_the_same_numbers_in_bf16(build, device, tmp_path):
    # Every token takes every expert, so that no near tie can part the two.
    shape = dataclasses.replace(SHAPE, dense_layers=0, experts_per_token=SHAPE.experts)
    write(tmp_path, stored(lambda tensor: False, shape=shape), shape)
    request = {"token_ids": range(100), "max_tokens": 1, "prompt_logprobs": 0}
    with Launcher(build, device, tmp_path, tmp_path) as launch:
        plain = launch.serve("--prefill=0")
        fp8 = launch.serve("--prefill=0", "--quantization=fp8")
        expected = plain.generate(**request).prompt_logprobs
        assert len(expected) == 99
        assert fp8.generate(**request).prompt_logprobs == pytest.approx(expected, abs=0.05)
        assert "with FP8 experts" in fp8.log and "with bf16 experts" in plain.log


def test_bad_fp8_tensors_are_named(loader, tmp_path):
    name = "model.layers.1.block_sparse_moe.experts.1.w1.weight"
    tensors = stored(lambda tensor: tensor.name == name)
    weight, scale = (tensor for tensor in tensors if tensor.name.startswith(name))
    others = {tensor: values for tensor, values in tensors.items() if tensor != scale}
    by_block = dataclasses.replace(scale, shape=(2, 64))
    for damaged, cause in [
        (others, "needs a weight_scale"),
        (others | {by_block: tensors[scale]}, "needs a weight_scale"),
        (tensors | {scale: tensors[scale] * np.inf}, "or its scale is not finite"),
        (tensors | {weight: tensors[weight] | 1}, "or its scale is not finite"),
    ]:
        assert f"{name} {cause}" in loader.refusal(write(tmp_path, damaged))
