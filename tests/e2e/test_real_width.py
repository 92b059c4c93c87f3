"""The accuracy test on eight layers of the published width, with all 256 experts. It needs torch,
transformers, accelerate, 70 GB of GPU memory and 28 GB in /dev/shm."""

import dataclasses
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import accuracy
import checkpoint
import make_checkpoint
import pytest

SHAPE = dataclasses.replace(checkpoint.PUBLISHED, layers="KKKMKKKM")
SHARD_BYTES = 2 * 10**9


def write_model(folder, device):
    import torch

    def values(tensor):
        seed = torch.Generator(device).manual_seed(zlib.crc32(tensor.name.encode()))
        made = torch.empty(tensor.count, device=device)
        made.uniform_(*make_checkpoint.value_range(tensor), generator=seed)
        if tensor.name.endswith("A_log"):
            made[0] = make_checkpoint.LARGEST_A_LOG
        # With the float tensors rounded too, one load serves both of transformers' runs.
        made = made.bfloat16()
        return (made.float() if tensor.dtype == "F32" else made.view(torch.int16)).cpu().numpy()

    make_checkpoint.write_all_but_weights(folder, SHAPE)
    checkpoint.write_weights(folder, checkpoint.tensors(SHAPE), values, SHARD_BYTES)
    torch.cuda.empty_cache()


def judge(folder, device):
    import reference
    import torch

    sequences = reference.random_sequences(SHAPE.vocab, seed=0)
    model = reference.load(folder, torch.bfloat16, device)
    rough = [reference.predict(model, tokens) for tokens in sequences]
    model.float()
    exact = [reference.predict(model, tokens) for tokens in sequences]
    return reference.golden(sequences, exact, rough)


@pytest.mark.gpu
def test_logprobs_at_the_real_width_are_within_the_error_of_bf16(launch, device):
    pytest.importorskip("transformers")
    started = time.monotonic()

    def report(event):
        print(f"{time.monotonic() - started:.0f} s: {event}")

    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        write_model(Path(folder), device)
        report("wrote the checkpoint")
        # Only a process's end gives all of torch's GPU memory back.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            golden = pool.submit(judge, Path(folder), device).result()
        report("ran transformers")
        server = launch.serve(*accuracy.DISAGGREGATED, model=folder)
        report("started the cluster")
        assert accuracy.excesses(server, golden) == {}
