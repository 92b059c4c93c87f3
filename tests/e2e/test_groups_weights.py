"""No rank holds the whole model, yet one changed value in any rank's copy of it is noticed."""

import dataclasses
import re
from pathlib import Path

import checkpoint
import make_checkpoint
import numpy as np
import pytest
from client import prompt_of, refused, wait_until
from test_groups import assert_all_refuse

SHAPE = checkpoint.Shape(layers="KMK", experts=6, experts_per_token=2)
FIRST_EXPERT = "model.layers.1.block_sparse_moe.experts.1.w3.weight"  # Rank 0's.
LAST_EXPERT = "model.layers.2.block_sparse_moe.experts.5.w2.weight"  # The last rank's.
COMPARES = "separate copies of the checkpoint"


def write(folder: Path, changed: str = "", listed=None, shape=SHAPE, **options) -> Path:
    def values(tensor):
        array = make_checkpoint.seeded_values(tensor, 0)
        if tensor.dtype == "F8_E4M3":
            array = np.full(tensor.count, 0x20, np.uint8)
        if tensor.name == changed:
            array[-1] *= 2
        return array

    make_checkpoint.write_all_but_weights(folder, shape)
    checkpoint.write_weights(folder, listed or checkpoint.tensors(shape), values, **options)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory) -> Path:
    return write(tmp_path_factory.mktemp("model"))


def differs(rank: int, tensor: str) -> str:
    return f"differ in the model's weights: rank {rank}'s copy of tensor {re.escape(tensor)} is"


def loaded_hash(worker) -> str:
    return worker.wait_for_log(r"GB of weights.* (\w{16})\n")[1]


@pytest.mark.parametrize(("odd", "tensor"), [(2, LAST_EXPERT), (1, FIRST_EXPERT), (0, LAST_EXPERT)])
def test_a_rank_with_one_other_value_in_an_expert_is_named(launch, tmp_path, odd, tensor):
    folders = {odd: write(tmp_path, tensor)}
    ranks = [launch.rank("both", "g", 3, rank, model=folders.get(rank)) for rank in range(3)]
    assert_all_refuse(ranks, differs(odd or 1, tensor))


@pytest.mark.parametrize("tensor", ["model.embed_tokens.weight", "lm_head.weight", LAST_EXPERT])
def test_a_stage_with_one_other_value_is_named(launch, tmp_path, tensor):
    shape = dataclasses.replace(SHAPE, vocab=33_024)  # The first two take more than one read.
    folders = [write(tmp_path / "0", shape=shape), write(tmp_path / "1", tensor, shape=shape)]
    stages = [launch.stage("p", 2, rank, model=folders[rank]) for rank in range(2)]
    assert_all_refuse(stages, differs(1, tensor))


def test_a_rank_with_one_other_fp8_scale_is_named(launch, tmp_path):
    listed = [tensor for tensor in checkpoint.tensors(SHAPE) if tensor.name != FIRST_EXPERT]
    [expert] = set(checkpoint.tensors(SHAPE)) - set(listed)
    scale = checkpoint.Tensor(f"{expert.name}_scale", (expert.shape[0], 1), "F32")
    listed += [dataclasses.replace(expert, dtype="F8_E4M3"), scale]
    folders = [write(tmp_path / "0", "", listed), write(tmp_path / "1", scale.name, listed)]
    ranks = [launch.rank("both", "g", 2, rank, model=folders[rank]) for rank in range(2)]
    assert_all_refuse(ranks, differs(1, expert.name))


@pytest.mark.parametrize("flags", [[], ["--quantization=fp8"]])
def test_equal_copies_in_other_shards_load_as_shared_files_do(launch, tmp_path, flags):
    copy = write(tmp_path, shard_bytes=1 << 18)
    sharing = launch.group("decode", 2, *flags)
    apart = [launch.rank("decode", "g", 2, r, *flags, model=copy if r else None) for r in range(2)]
    server = launch.serve(workers=[*sharing, *apart])
    server.wait_for_workers(4)
    assert [COMPARES in rank.log for rank in sharing + apart] == [False, False, True, True]
    assert list(map(loaded_hash, apart)) == list(map(loaded_hash, sharing))


def test_a_group_with_one_other_value_gets_no_state_from_the_rest(launch, tmp_path):
    other = write(tmp_path / "model", LAST_EXPERT)
    state = f"--state-dir={tmp_path / 'state'}"
    odd = launch.group("decode", 2, state, model=other)
    server = launch.serve(workers=odd)
    server.call("Contexts/Create", name="doc", token_ids=prompt_of(20))
    server.call("Contexts/Save", name="doc")

    plain = launch.group("decode", 2, state)
    server = launch.serve(workers=plain)
    with refused("FAILED_PRECONDITION", "saved with other weights"):
        server.call("Contexts/Restore", name="doc")

    server = launch.serve(workers=[*plain, *odd])
    wait_until(
        lambda: [w.state for w in server.call("Admin/ListWorkers").absent] == ["refused"] * 2,
        "one of the two groups to be refused",
    )
