import dataclasses
import socket
import subprocess
from pathlib import Path

import checkpoint
import make_checkpoint
import pytest
from cluster import Launcher
from judge import Judge
from scripted import CONTEXT_TOKENS, ScriptedWorker


@pytest.fixture(scope="session")
def model(tmp_path_factory, device) -> Path:
    """A narrow seeded checkpoint, with 1,024 tokens."""
    folder = tmp_path_factory.mktemp("model")
    shape = checkpoint.Shape(max_length=32768)
    if device == "cuda":
        # Where rounding varies from run to run, a routing choice could flip. This leaves none.
        shape = dataclasses.replace(shape, experts_per_token=shape.experts)
    make_checkpoint.make(folder, shape)
    return folder


@pytest.fixture
def port():
    """Reserved for this test on every address. Nothing listens on it until the test says so."""
    family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET
    with socket.socket(family) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield holder.getsockname()[1]


def openssl(folder: Path, command: str) -> None:
    subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)


@pytest.fixture(scope="session")
def pems(tmp_path_factory) -> Path:
    """NAME.pem and NAME.key: `stranger` is signed by itself, and the others by `ca`."""
    folder = tmp_path_factory.mktemp("pems")
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    names = "subjectAltName=DNS:deltad-cluster,IP:127.0.0.1"
    (folder / "names").write_text(names)
    for name in ("ca", "stranger"):
        files = f"-keyout {name}.key -out {name}.pem"
        openssl(folder, f"req -x509 {new_key} {files} -subj /CN={name} -addext {names}")
    (folder / "other-names").write_text("subjectAltName=DNS:deltad-cluster.example")
    for name, days, kind in (("good", 1, ""), ("expired", -1, ""), ("other", 1, "other-")):
        openssl(folder, f"req {new_key} -keyout {name}.key -out request -subj /CN={name}")
        signing = f"-CA ca.pem -CAkey ca.key -days {days} -extfile {kind}names"
        openssl(folder, f"x509 -req -in request {signing} -out {name}.pem")
    return folder


def launcher(scope: str):
    @pytest.fixture(scope=scope)
    def fixture(build, device, model, tmp_path_factory):
        with Launcher(build, device, model, tmp_path_factory.mktemp("logs")) as launch:
            yield launch

    return fixture


# What these start is stopped with the test, the module or the session.
launch = launcher("function")
module_launch = launcher("module")
session_launch = launcher("session")


@pytest.fixture(scope="session")
def cluster(session_launch):
    """Shared by all tests that harm no process. Every prompt crosses between its two workers."""
    return session_launch.serve(
        "--prefill=1", "--decode=1", "--disaggregate-above=0", "--served-model-name=test"
    )


@pytest.fixture(scope="session")
def scripted_cluster(build, model, session_launch):
    worker = ScriptedWorker(build, model)
    flags = ["--served-model-name=test", f"--max-model-len={CONTEXT_TOKENS}"]
    server = session_launch.serve(*flags, workers=[worker])
    server.worker = worker
    yield server
    worker.server.stop(0)


@pytest.fixture
def scripted(scripted_cluster):
    """A coordinator whose one `worker` is a ScriptedWorker."""
    scripted_cluster.worker.reset()
    return scripted_cluster


@pytest.fixture(scope="session")
def judge(session_launch, device):
    return Judge(session_launch.serve("--prefill=0", "--no-enable-prefix-caching"), device)
