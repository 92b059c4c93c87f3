"""deltad-worker alone, and in pairs, with no coordinator in between."""

import json
import math
import shutil
import socket
import subprocess
import urllib.error
import urllib.request

import checkpoint
import grpc
import make_checkpoint
import pytest
from attachment import SAVE, attach, prompt_of
from client import PATIENCE_S, wait_until

INVALID_ARGUMENT, ABORTED, INTERNAL = 3, 10, 13
SAMPLED = {"temperature": 1, "repetition_penalty": 1.3, "frequency_penalty": 0.5}
# Two runs of one sequence in different batches and chunks. Lost state costs several units.
LOGPROB_ERROR = 0.25
CLUSTER_TLS = [
    "--cluster-cert={pems}/good.pem",
    "--cluster-key={pems}/good.key",
    "--cluster-ca={pems}/ca.pem",
]


@pytest.fixture(scope="module")
def worker(module_launch):
    return attach(module_launch)


def assert_as_cold(worker, prompt, result):
    """Scores the tokens with no cache, so that a near tie cannot send the two runs apart."""
    cold = worker.run(prompt + [token for token, _ in result], score_prompt=True)
    cold.result()
    scores = [token.logprob for part in cold.events["scores"] for token in part.tokens]
    expected = scores[len(prompt) - 1 :]
    assert [logprob for _, logprob in result] == pytest.approx(expected, abs=LOGPROB_ERROR)


@pytest.mark.parametrize("layers", ["KKKM", "KK", "MM"])
@pytest.mark.parametrize(
    "staging", [[], ["--transport-staging", "--transfer-timeout=86400"]], ids=["direct", "staged"]
)
def test_state_is_byte_equal_after_a_pull_into_scattered_pages(launch, tmp_path, layers, staging):
    """Saved files hold the state's own bytes, so they judge the digest as well."""
    model = tmp_path / "model"
    make_checkpoint.make(model, checkpoint.Shape(layers=layers, max_length=2048))
    source = attach(launch, f"--state-dir={tmp_path}/source", *staging, model=model)
    flags = [f"--state-dir={tmp_path}/receiver", "--max-num-seqs=9", *staging]
    receiver = attach(launch, *flags, model=model)
    bookings = [receiver.run([1], 1, await_resume=True) for _ in range(8)]
    bookings[-1].wait_for("booked")
    for booking in bookings[::2]:
        receiver.send(cancel=booking.id)

    prompt = prompt_of(1100)
    source.keep("moved", prompt)
    moved = receiver.keep("moved", prompt, source={"address": source.grpc, "tokens": 1099})
    hello = receiver.hello
    assert moved.wait_for("transferred").bytes == hello.slot_bytes + 1099 * hello.page_bytes // 256
    assert moved.wait_for("started").reused_tokens == 1099
    assert source.context(SAVE, "moved").status == receiver.context(SAVE, "moved").status == 0
    first, second = tmp_path.glob("*/*/*.context")
    assert first.read_bytes() == second.read_bytes()


def test_a_hand_off_with_prefetch_goes_on_as_one_worker_would(launch, worker):
    receiver = attach(launch, role="decode")
    prompt = prompt_of(900, seed=1)
    runner = receiver.run(prompt, 12, sampling=SAMPLED, await_resume=True)
    source = worker.run(prompt, 12, sampling=SAMPLED, hold=True)
    held = {"address": worker.grpc, "tokens": source.wait_for("held").tokens}
    receiver.send(prefetch={"id": runner.id, "source": held | {"tokens": 600}})
    assert runner.wait_for("transferred").bytes == 2 * receiver.hello.page_bytes
    first = source.wait_for("token")
    receiver.send(resume={"id": runner.id, "output": [first.token], "source": held})
    result = [(first.token, first.logprob), *runner.result()]
    worker.send(cancel=source.id)

    rest = receiver.hello.slot_bytes + (900 - 512) * receiver.hello.page_bytes // 256
    assert runner.events["transferred"][1].bytes == rest
    assert result == worker.run(prompt, 12, sampling=SAMPLED).result()
    worker.wait_until_idle()
    receiver.wait_until_idle()


def test_state_does_not_move_between_different_weights(launch, worker, tmp_path):
    make_checkpoint.make(tmp_path, checkpoint.Shape(max_length=2048), seed=1)
    other = attach(launch, model=tmp_path)
    prompt = prompt_of(100, seed=2)
    worker.run(prompt, 1).result()
    ended = other.run(prompt, 1, source={"address": worker.grpc, "tokens": 99}).wait_for("ended")
    assert ended.status == ABORTED
    assert "different weights" in ended.message


@pytest.mark.parametrize("host_bytes", ["0", "32M"])
def test_sequences_that_outgrow_the_pool_are_paused_and_not_failed(launch, worker, host_bytes):
    """Each reserves 9 of the 19 pages, and needs 10."""
    hello = worker.hello
    cache_bytes = 3 * hello.slot_bytes + 19 * hello.page_bytes
    flags = [f"--cache-bytes={cache_bytes}", "--max-model-len=4608"]
    tight = attach(launch, *flags, f"--host-cache-bytes={host_bytes}")
    assert (tight.hello.slots, tight.hello.pages) == (3, 19)
    prompts = [prompt_of(256, seed) for seed in (3, 4)]
    with tight.together():
        sequences = [tight.run(prompt, 2060, sampling=SAMPLED) for prompt in prompts]
    results = [sequence.result() for sequence in sequences]
    tight.wait_until_idle()
    assert tight.load.pauses > 0
    assert (tight.load.host_bytes > 0) == (host_bytes != "0")
    assert [len(result) for result in results] == [2060, 2060]
    assert_as_cold(
        worker, prompts[1] + [token for token, _ in results[1][:2000]], results[1][2000:]
    )


def test_nan_fails_its_own_request_and_leaves_nothing_behind(launch, tmp_path):
    poison = 1000
    # Every expert is taken, so that the GPU's rounding cannot flip a routing choice.
    shape = checkpoint.Shape(max_length=2048, experts_per_token=8)

    def values(tensor):
        seeded = make_checkpoint.seeded_values(tensor, 0)
        if "embed_tokens" in tensor.name:
            seeded[poison * shape.hidden] = math.nan
        return seeded

    make_checkpoint.write_all_but_weights(tmp_path, shape)
    checkpoint.write_weights(tmp_path, checkpoint.tensors(shape), values)
    sick = attach(launch, "--max-num-seqs=8", model=tmp_path)
    fresh = attach(launch, model=tmp_path)
    never = {"bias_tokens": [poison], "bias_values": [-math.inf]}
    prompts = [prompt_of(20, seed) for seed in range(7)]
    healthy = [sick.run(prompt, 40, sampling=never) for prompt in prompts]
    for _ in range(2):
        failing = sick.run([*prompt_of(300), poison, *prompt_of(300)], 40)
        assert failing.wait_for("ended").status == INTERNAL
        assert failing.wait_for("started").reused_tokens == 0
        assert not failing.events["token"]
    for prompt, sequence in zip(prompts, healthy, strict=True):
        assert_as_cold(fresh, prompt, sequence.result())
    assert_as_cold(fresh, [5], sick.run([5], 8, sampling=never).result())


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": []}, "needs a prompt"),
        ({"prompt": [1024]}, "outside the vocabulary"),
        ({"output": [-1]}, "outside the vocabulary"),
        ({"prompt": [1] * 32769}, "--max-model-len"),
        ({"salt": b"short"}, "salt"),
        ({"keep": {"name": "unheld"}}, "held run"),
        ({"sampling": {"temperature": math.nan}}, "temperature"),
        ({"sampling": {"top_logprobs": 21}}, "top_logprobs"),
        ({"sampling": {"bias_tokens": [1]}}, "bias_values"),
        ({"sampling": {"stop_tokens": [1 << 30]}}, "outside the vocabulary"),
    ],
)
def test_a_bad_run_is_refused_by_name(worker, fields, cause):
    ended = worker.run(**{"prompt": [1], "max_tokens": 1} | fields).wait_for("ended")
    assert ended.status == INVALID_ARGUMENT
    assert cause in ended.message


@pytest.mark.parametrize(
    ("pin", "code"),
    [
        (None, grpc.StatusCode.INVALID_ARGUMENT),
        ({"tokens": 10, "first_page": 1}, grpc.StatusCode.INVALID_ARGUMENT),
        ({"tokens": 10, "pages_only": True}, grpc.StatusCode.INVALID_ARGUMENT),
        ({"tokens": 1 << 30}, grpc.StatusCode.INVALID_ARGUMENT),
        ({"tokens": 10, "key": b"k" * 32}, grpc.StatusCode.NOT_FOUND),
    ],
)
def test_a_bad_pin_is_refused(worker, pin, code):
    fields = {"pin": pin | {"fingerprint": worker.hello.fingerprint}} if pin else {"confirm": {}}
    with pytest.raises(grpc.RpcError) as refusal:
        worker.lend(**fields)
    assert refusal.value.code() == code


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--cache-bytes=1M"], "raise --gpu-memory-utilization or --cache-bytes"),
        (["--cache-bytes=8M", "--max-model-len=32K"], "lower --max-model-len"),
        (["--max-model-len=33K"], "the model's limit of 32768"),
        (["--listen=0.0.0.0:0"], "--insecure-cluster"),
        (["--cluster-cert=cert.pem"], "go together"),
        (["--state-dir=/dev/null/contexts"], "--state-dir"),
        (["--transport=rdma", "--transport-interface=absent:1"], "there is no RDMA"),
        (["--transport-interface=absent:1"], "there is no RDMA"),
        (["--transport=tcp"], "needs --transport-interface"),
        (["--transport=tcp", "--transport-interface=absent"], "no network interface 'absent'"),
        (["--listen=127.0.0.1:{taken}"], "in use"),
        (["--health=127.0.0.1:{taken}"], "in use"),
        (["--expert-parallel=2", "--group-leader=127.0.0.1:{taken}"], "in use"),
        ([*CLUSTER_TLS, "--cluster-cert={pems}/absent.pem"], "cannot read"),
        ([*CLUSTER_TLS, "--cluster-ca={pems}/expired.pem"], "expired.pem expired on"),
        ([], "safetensors"),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_are_read(
    launch, model, pems, tmp_path, flags, cause
):
    shutil.copy(model / "config.json", tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.format(taken=taken.getsockname()[1], pems=pems) for flag in flags]
        process = launch.worker("both", *flags, model=tmp_path)
        assert process.wait() == 1
    assert cause in process.log.splitlines()[-1]


def test_a_small_cache_shortens_the_context_and_says_so(launch):
    small = attach(launch, "--cache-bytes=8M")
    longest = small.hello.context_tokens
    assert f"room for sequences of {longest} tokens" in small.process.log
    assert len(small.run(prompt_of(longest - 3), 100).result()) == 3


def test_probe_counts_the_weights(build, model):
    command = [build / "bin/deltad-worker", f"--model={model}", "--device=cpu", "--probe"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    stored = sum(file.stat().st_size for file in model.glob("*.safetensors"))
    assert (found["device"], found["count"]) == ("cpu", 1)
    assert found["weight_bytes"] == pytest.approx(stored, rel=0.05)


def test_http_probes_follow_a_drain(launch, port):
    address = f"127.0.0.1:{port}"
    draining = attach(launch, f"--health={address}", "--grace-period=600")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def status(path):
        try:
            return opener.open(f"http://{address}{path}", timeout=PATIENCE_S).status
        except urllib.error.HTTPError as error:
            return error.code

    booking = draining.run([1], 1, await_resume=True)
    booking.wait_for("booked")
    assert (status("/health"), status("/livez")) == (200, 200)
    assert draining.is_serving()
    draining.send(drain={})
    wait_until(lambda: status("/health") == 503, "the drain to show")
    assert status("/livez") == 200
    assert not draining.is_serving()
    draining.send(cancel=booking.id)
    assert draining.process.wait() == 0
