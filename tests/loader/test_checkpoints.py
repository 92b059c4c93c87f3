"""Equal weights load alike however they are stored, and bad files are named."""

import dataclasses
import json
import os
import shutil
import struct
from pathlib import Path

import checkpoint
import make_checkpoint
import numpy as np
import pytest
from checkpoint import Tensor

SHAPE = checkpoint.Shape(layers="KM", experts=3, shared_experts=2)
TENSORS = list(checkpoint.tensors(SHAPE))
INDEX = "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4999482712\n"


def values(tensor):
    """Exact in both types, and the same under both names of a dense FFN."""
    name = tensor.name.replace("layers.0.block_sparse_moe", "layers.0.mlp")
    seeded = make_checkpoint.seeded_values(dataclasses.replace(tensor, name=name), seed=0)
    return (seeded.view(np.uint32) & 0xFFFF0000).view(np.float32)


def write(folder, tensors=TENSORS, values=values, shard_bytes=checkpoint.SHARD_BYTES):
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint.write_config(folder, SHAPE)
    checkpoint.write_weights(folder, tensors, values, shard_bytes)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def original(loader, tmp_path_factory):
    return loader.fingerprint(write(tmp_path_factory.mktemp("original")))


@pytest.fixture
def sharded(tmp_path):
    return write(tmp_path / "model", shard_bytes=1 << 20)


def second_shard(folder):
    return next(folder.glob("model-00002-*"))


def test_shards_load_like_one_file(loader, original, sharded):
    assert loader.fingerprint(sharded) == original
    assert loader.fingerprint(f"{sharded}//") == original


@pytest.mark.parametrize("dtype", ["F32", "BF16"])
def test_any_tensor_may_have_either_type(loader, original, tmp_path, dtype):
    retyped = [dataclasses.replace(tensor, dtype=dtype) for tensor in TENSORS]
    assert loader.fingerprint(write(tmp_path, retyped)) == original


def test_a_checkpoint_as_transformers_saves_it(loader, original, tmp_path):
    renamed = [
        dataclasses.replace(tensor, name=tensor.name.replace(".mlp.", ".block_sparse_moe."))
        for tensor in TENSORS
    ]
    write(tmp_path, renamed)
    shutil.copyfile(Path(__file__).with_name("saved_config.json"), tmp_path / "config.json")
    assert loader.fingerprint(tmp_path) == original


def test_a_config_as_an_editor_saves_it(loader, original, sharded):
    path = sharded / "config.json"
    text = path.read_text().replace('"hidden_size": 128', '"hidden_size": 128.0')
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert loader.fingerprint(sharded) == original


@pytest.mark.parametrize("part", ["A_log", "experts.2.w2", "shared_experts.down", "lm_head"])
def test_one_changed_weight_changes_the_fingerprint(loader, original, tmp_path, part):
    def changed(tensor):
        array = values(tensor)
        if part in tensor.name:
            array[-1] *= -1
        return array

    assert loader.fingerprint(write(tmp_path, values=changed)) != original


def test_synthetic_weights_need_only_the_config(loader, original, tmp_path):
    checkpoint.write_config(tmp_path, SHAPE)
    assert loader.fingerprint(tmp_path, "synthetic") == loader.fingerprint(tmp_path, "synthetic")
    assert loader.fingerprint(tmp_path, "synthetic") != original
    assert "--synthetic-weights" in loader.refusal(tmp_path)


@pytest.mark.parametrize(
    "variable, cache",
    [("HF_HUB_CACHE", "."), ("HF_HOME", "hub"), ("HOME", ".cache/huggingface/hub")],
)
def test_a_repo_id_is_found_in_the_hub_cache(loader, original, tmp_path, variable, cache):
    repo = tmp_path / cache / "models--someone--tiny"
    write(repo / "snapshots" / "0123abcd")
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("0123abcd")
    environment = {variable: str(tmp_path)}
    assert loader.fingerprint("someone/tiny", env=environment) == original
    assert "hf download someone/other" in loader.refusal("someone/other", env=environment)


def test_a_model_that_is_no_folder(loader, sharded):
    assert "No such file" in loader.refusal(sharded / "absent")
    assert "give the folder" in loader.refusal(sharded / "config.json")


DAMAGE = {
    "missing": (lambda data: None, "No such file"),
    "empty": (lambda data: b"", "cut"),
    "cut in the header": (lambda data: data[:100], "cut"),
    "cut in the data": (lambda data: data[:-1], "cut"),
    "too long": (lambda data: data + b"\0", "too long"),
    "a pointer": (lambda data: LFS_POINTER, "git lfs pull"),
    "an error page": (lambda data: b"<html>Not found</html>", "not a safetensors file"),
    "bad JSON": (lambda data: data.replace(b"{", b"[", 1), "header is damaged"),
    "another type": (lambda data: data.replace(b'"BF16"', b'"F16" ', 1), "type is F16"),
    "wrong type": (lambda data: data.replace(b'"BF16"', b'"F32" ', 1), "its shape needs"),
    "no shape": (lambda data: data.replace(b'"shape"', b'"shapy"', 1), "malformed"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_shard_is_named(loader, sharded, damage):
    change, cause = DAMAGE[damage]
    path = second_shard(sharded)
    data = change(path.read_bytes())
    path.unlink()
    if data is not None:
        path.write_bytes(data)
    message = loader.refusal(sharded)
    assert path.name in message
    assert cause in message.replace(str(sharded), "")


def test_a_pipe_in_place_of_a_file_does_not_hang(loader, sharded):
    for path in (second_shard(sharded), sharded / "config.json"):
        path.unlink()
        os.mkfifo(path)
        assert path.name in loader.refusal(sharded, timeout=60)


@pytest.mark.parametrize(
    "spans, cause",
    [([[0, 4], [2, 6]], "overlaps"), ([[0, 4], [6, 10]], "gap"), ([[-4, 0], [0, 4]], "malformed")],
)
def test_tensors_must_tile_their_file(loader, sharded, spans, cause):
    entries = {str(span): {"dtype": "F32", "shape": [1], "data_offsets": span} for span in spans}
    header = json.dumps(entries).encode()
    second_shard(sharded).write_bytes(struct.pack("<Q", len(header)) + header + bytes(spans[1][1]))
    assert cause in loader.refusal(sharded).replace(str(sharded), "")


@pytest.mark.parametrize("name", ["config.json", INDEX])
@pytest.mark.parametrize(
    "data, cause", [(b'{"a": ', "not JSON"), (b"[]", "JSON object"), (LFS_POINTER, "git lfs pull")]
)
def test_a_damaged_json_file_is_named(loader, sharded, name, data, cause):
    (sharded / name).write_bytes(data)
    message = loader.refusal(sharded)
    assert name in message and cause in message


def test_the_index_must_agree_with_the_shards(loader, sharded):
    files = json.loads((sharded / INDEX).read_text())["weight_map"]
    shutil.copyfile(second_shard(sharded), sharded / "copy")
    for file, cause in [
        (second_shard(sharded).name, "which lacks it"),
        ("copy", "is in both"),
        ("../elsewhere", "in its own folder"),
    ]:
        edit_json(sharded / INDEX, weight_map=files | {"model.norm.weight": file})
        assert cause in loader.refusal(sharded)


def test_the_weights_must_be_those_of_the_config(loader, tmp_path):
    assert "lack tensor lm_head.weight" in loader.refusal(write(tmp_path, TENSORS[:-1]))

    transposed = Tensor("lm_head.weight", (SHAPE.hidden, SHAPE.vocab))
    message = loader.refusal(write(tmp_path, [*TENSORS[:-1], transposed]))
    assert "lm_head.weight is 128 x 1024, and config.json calls for 1024 x 128" in message

    bias = Tensor("model.layers.0.self_attn.g_b_proj.bias", (256,))
    assert f"{bias.name} is no part" in loader.refusal(write(tmp_path, [*TENSORS, bias]))


def test_a_model_too_large_is_refused_before_any_is_made(loader, tmp_path):
    checkpoint.write_config(tmp_path, dataclasses.replace(checkpoint.PUBLISHED, hidden=1 << 20))
    message = loader.refusal(tmp_path, "synthetic")
    assert "the weights take 44" in message and "--quantization fp8, which takes 23" in message
    assert "--quantization" not in loader.refusal(tmp_path, "synthetic", "fp8")


COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}
LINEAR = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 2}


@pytest.mark.parametrize(
    "key, value, cause",
    [
        ("model_type", "llama", "model_type is llama"),
        ("linear_attn_config", LINEAR | {"gate_lower_bound": -5}, "gate_lower_bound"),
        ("linear_attn_config", LINEAR | {"use_full_rank_gate": True}, "use_full_rank_gate"),
        ("linear_attn_config", LINEAR | {"head_dim": 64}, "head_dim must be 128"),
        ("linear_attn_config", LINEAR | {"kda_layers": [0]}, "from 1 to"),
        ("linear_attn_config", LINEAR | {"kda_layers": []}, "layer 1 must be in exactly one"),
        ("linear_attn_config", LINEAR | {"kda_layers": [1, 2]}, "layer 2 must be in exactly one"),
        ("layer_types", ["linear_attention", "sliding_attention"], "for each of the 2 layers"),
        ("gate_lower_bound", -5, "gate_lower_bound is set"),
        ("q_lora_rank", 1536, "q_lora_rank is set"),
        ("mla_use_output_gate", True, "mla_use_output_gate is set"),
        ("attn_res_block_size", 12, "attn_res_block_size is set"),
        ("routed_expert_hidden_size", 3584, "routed_expert_hidden_size is set"),
        ("tie_word_embeddings", True, "tie_word_embeddings is set"),
        ("quantization_config", {"quant_method": "awq"}, "quantization_config"),
        ("quantization_config", COMPRESSED | {"format": "pack-quantized"}, "not plain FP8"),
        ("quantization_config", COMPRESSED | {"transform_config": {"u": {}}}, "not plain FP8"),
        ("hidden_act", "situ", 'hidden_act must be "silu"'),
        ("moe_router_activation_func", "softmax", 'must be "sigmoid"'),
        ("mla_use_nope", False, "mla_use_nope must be true"),
        ("num_expert_group", 8, "num_expert_group must be 1"),
        ("num_key_value_heads", 1, "num_key_value_heads must equal"),
        ("num_experts_per_token", 4, "from 1 to 3"),
        ("hidden_size", 100, "multiple of 128"),
        ("hidden_size", "128", "whole number"),
        ("vocab_size", None, "vocab_size is missing"),
        ("rms_norm_eps", 0, "rms_norm_eps must be a positive"),
        ("num_hidden_layers", 10**30, "num_hidden_layers must be"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused(loader, tmp_path, key, value, cause):
    checkpoint.write_config(tmp_path, SHAPE)
    edit_json(tmp_path / "config.json", **{key: value})
    message = loader.refusal(tmp_path, "synthetic")
    assert "config.json" in message and cause in message
