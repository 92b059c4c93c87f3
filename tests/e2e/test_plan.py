"""deltactl plan, which needs no server."""

import re
import subprocess

import checkpoint
import make_checkpoint
import pytest
from client import PATIENCE_S


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    make_checkpoint.write_all_but_weights(folder, checkpoint.PUBLISHED)
    return folder


def plan(build, folder, *flags, status=0):
    command = [build / "bin/deltactl", "plan", "--model", folder, *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert result.returncode == status, result.stderr
    assert not re.search(r"\b(nan|inf)\b", result.stdout)
    return result


def advice(result):
    return re.findall(r"deltad serve --model DIR (.*)", result.stdout)


def test_one_h100_needs_fp8(build, published):
    result = plan(build, published, "--gpu=h100", "--kv-cache-dtype=fp8")
    assert re.search(r"bf16 +1 +98\.2 GB +does not fit", result.stdout)
    assert "Predicted, not measured" in result.stdout
    assert advice(result) == ["--prefill 0 --decode 1 --quantization fp8 --kv-cache-dtype fp8"]


def test_two_h100s_hold_bf16_only_as_a_group(build, published):
    result = plan(build, published, "--gpu=h100", "--gpus=2", "--concurrency=4")
    assert advice(result) == [
        "--prefill 0 --decode 1 --expert-parallel 2",
        "--prefill 0 --decode 2 --quantization fp8",
    ]


def test_says_when_replicas_beat_groups(build, published):
    workload = ["--gpus=4", "--prompt-tokens=1K", "--output-tokens=1K", "--concurrency=200"]
    slow = plan(build, published, *workload, "--link-gbps=5")
    assert advice(slow)[0] == "--prefill 0 --decode 4"
    assert "expert parallelism at any concurrency" in slow.stdout
    fast = plan(build, published, *workload, "--link-gbps=3600")
    assert "--expert-parallel" in advice(fast)[0]
    assert 1 < int(re.search(r"expert parallelism below about (\d+)", fast.stdout)[1]) <= 200


def test_one_long_prompt_gets_a_pipeline(build, published):
    result = plan(build, published, "--gpus=3", "--prompt-tokens=1000k", "--concurrency=1")
    assert advice(result)[0] == "--prefill 1 --decode 1 --prefill-stages 2"


@pytest.mark.parametrize("layers", ["KK", "MM", "K"])
@pytest.mark.parametrize("tokens", [1, 600])
def test_models_that_lack_a_kind_of_layer(build, tmp_path, layers, tokens):
    make_checkpoint.write_all_but_weights(tmp_path, checkpoint.Shape(layers=layers))
    lengths = [f"--prompt-tokens={tokens}", f"--output-tokens={tokens}"]
    assert advice(plan(build, tmp_path, "--gpus=3", *lengths))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gpu=a100"], "h200"),
        (["--gpus=0"], "--gpus"),
        (["--link-gbps=0"], "--link-gbps"),
        (["--concurrency=many"], "--concurrency"),
        (["--prompt-tokens=1M"], "the model's limit is 1048576"),
        (["--gpu-memory-utilization=0.3"], "no layout holds the model"),
    ],
)
def test_refusals_name_their_cause(build, published, flags, cause):
    result = plan(build, published, *flags, status=1)
    assert cause in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not advice(result)


def test_a_missing_or_broken_config_is_named(build, tmp_path):
    assert "config.json" in plan(build, tmp_path, status=1).stderr
    (tmp_path / "config.json").write_text("{")
    assert "config.json" in plan(build, tmp_path, status=1).stderr


def test_deltactl_links_neither_cuda_nor_ucx(build):
    libraries = subprocess.check_output(["ldd", build / "bin/deltactl"], text=True)
    assert "libgrpc" in libraries
    assert not re.search("libcu(da|blas)|libnccl|libucp|libibverbs", libraries)
