"""The 48B model's 20 shards, as sparse files in memory that take only the pages written."""

import hashlib
import os
import struct

import checkpoint

# Of moonshotai/Kimi-Linear-48B-A3B-Instruct at revision e1df551a.
INDEX_SHA256 = "e63dba2b42cfe38ad7f2fd7cf561706c584f8fe7b42016baba16b27fe0d06bab"
SHARD_BYTES = [
    *(4999482712, 4999923264, 4997138040, 4997148016, 4999923296, 4997138040, 4997148128),
    *(4999924384, 4997139104, 4997149016, 4999924408, 4997139104, 4997148992, 4999924440),
    *(4997139104, 4997148960, 4999924472, 4997139104, 4999934384, 3280687152),
]


def is_widened(tensor):
    return tensor.name.endswith("e_score_correction_bias")


def write_marked_shard(file, shard, marks):
    """Each tensor starts and ends with its own number, and is otherwise a hole."""
    offset = file.write(checkpoint.shard_header(shard))
    for tensor in shard:
        mark = struct.pack("<HH", marks[tensor], marks[tensor])
        os.pwrite(file.fileno(), mark, offset)
        offset += tensor.nbytes
        os.pwrite(file.fileno(), mark, offset - len(mark))
    return offset


def test_every_tensor_of_the_published_layout_is_read(loader, tmp_path, request):
    tensors = list(checkpoint.tensors(checkpoint.PUBLISHED))
    assert len(tensors) == 20_493
    marks = {tensor: number for number, tensor in enumerate(tensors, start=1)}
    shards = checkpoint.plan_shards(tensors, checkpoint.SHARD_BYTES)
    checkpoint.write_config(tmp_path, checkpoint.PUBLISHED)
    checkpoint.write_index(tmp_path, shards)
    index = (tmp_path / "model.safetensors.index.json").read_bytes()
    assert hashlib.sha256(index).hexdigest() == INDEX_SHA256
    for (name, shard), size in zip(shards.items(), SHARD_BYTES, strict=True):
        file = open(os.memfd_create(name), "wb", buffering=0)
        request.addfinalizer(file.close)
        assert write_marked_shard(file, shard, marks) == size
        (tmp_path / name).symlink_to(f"/proc/{os.getpid()}/fd/{file.fileno()}")

    result = loader.run(tmp_path, "trace")
    assert result.returncode == 0, result.stderr

    *writes, (_, total_bytes) = (
        tuple(map(int, line.split())) for line in result.stdout.splitlines()
    )
    starts, ends = {}, {}
    covered = 0
    for offset, size, first, last in sorted(writes):
        assert offset == covered, "the writes must tile the allocation"
        covered += size
        starts[first >> 16] = offset
        ends[last >> 16] = covered
    assert covered == total_bytes
    for tensor, mark in marks.items():
        size = tensor.nbytes * (2 if is_widened(tensor) else 1)
        assert ends[mark] - starts[mark] == size, tensor.name
