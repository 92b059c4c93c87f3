"""The chart on a real API server."""

import subprocess

import pytest
from client import wait_until
from kube import CHART, EXAMPLES, IMAGE, Release, example
from shell import needs, run


def secrets_of(release):
    return {secret["metadata"]["name"]: secret["data"] for secret in release.get("secrets")}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_installs_and_upgrades_with_flags_that_the_programs_take(api, build, name):
    # IPC_LOCK, for RDMA, is the one thing that the restricted level refuses.
    release = Release(api, name, "restricted" if name == "cpu-demo" else "privileged")
    release.apply(*example(name))
    secrets = secrets_of(release)
    assert len(secrets) == 2

    for component in ["coordinator", "prefill", "decode"]:
        [container] = release.pod(component)["spec"]["containers"]
        command = container["command"]
        program = command if component == "coordinator" else command[-1:]
        run(build / "bin" / program[0], *program[1:], *container["args"], "--help")

    changes = ["image.tag=next", "decode.replicas=2", "model.download.revision=v2"]
    release.apply(*example(name), *(f"--set={change}" for change in changes))
    assert secrets_of(release) == secrets

    def images():
        return [pod["spec"]["containers"][0]["image"] for pod in release.get("pods", "decode")]

    wait_until(lambda: "localhost/deltad:next" in images(), "a pod of the new version")


def test_the_download_job_leaves_the_mark_that_the_pods_wait_for(api):
    release = Release(api, "download", "restricted")
    pool = "--set=coordinator.nodeSelector.pool=small"
    release.apply(*example("two-h100"), "--set=transport.kind=tcp,prefill.replicas=0", pool)
    job = release.pod("download")["spec"]
    assert job["nodeSelector"] == release.test_pod()["spec"]["nodeSelector"] == {"pool": "small"}
    mark = job["containers"][0]["args"][-1]
    assert mark.startswith("/models/Kimi-Linear-48B-A3B-Instruct/")
    for component in ["coordinator", "decode"]:
        assert release.pod(component)["spec"]["initContainers"][0]["args"] == [mark]
    assert not release.get("deployments", "prefill")
    assert all(
        each["spec"]["progressDeadlineSeconds"] > 3600 for each in release.get("deployments")
    )


def test_the_key_to_saved_contexts_outlives_the_release(api):
    release = Release(api, "again", "restricted")
    values = [*example("cpu-demo"), "--set=savedContexts.create=true"]
    release.apply(*values)
    keys = secrets_of(release)["demo-deltad-keys"]
    release.helm("uninstall", "demo")
    release.apply(*values)
    assert secrets_of(release)["demo-deltad-keys"] == keys


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ("prefil.replicas=2", "prefil"),
        ("decode.replica=2", "replica"),
        ("decode.replicas=0", "decode/replicas"),
        ("prefill.replicas=two", "prefill/replicas"),
        ("prefill.resources.limits.memory=4GB", "memory"),
        ("device=gpu", "device"),
        ("model.quantization=int4", "quantization"),
        ("model.path=models", "model/path"),
        ("image.repository=", "image.repository"),
        ("model.path=/models/kimi", "model.volume"),
        ("model.download.enabled=true", "model.path"),
        ("transport.kind=rdma", "transport.rdmaResource"),
        ("networkPolicy.enabled=false", "networkPolicy.enabled"),
        ("tls.existingSecret=mine", "tls.serverName"),
        ("decode.autoscaling.enabled=true,decode.replicas=9", "decode.autoscaling.maxReplicas"),
    ],
)
def test_a_wrong_value_fails_by_name(value, named):
    needs("helm")
    command = ["helm", "template", CHART, *example("cpu-demo"), f"--set={value}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode != 0
    assert named in result.stderr


def test_the_defaults_never_choose_tcp():
    needs("helm")
    volume = "--set=model.volume.create=true"
    result = subprocess.run(["helm", "template", CHART, IMAGE, volume], capture_output=True)
    assert b"transport.rdmaResource is required" in result.stderr
