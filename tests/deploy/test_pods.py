"""The chart's pods as real processes from the CPU image, so that the two cannot drift apart."""

import base64
import json
import re
import signal
from types import SimpleNamespace

import pytest
from client import wait_until
from kube import CHART, Release, example
from node import Node
from shell import run

CAP_IPC_LOCK = 14


def add_certificate(release, folder):
    key, certificate = folder / "tls.key", folder / "tls.crt"
    subject = ["-subj", "/CN=deltad.test", "-addext", "subjectAltName=DNS:deltad.test"]
    run("openssl", "req", "-x509", "-noenc", *subject, "-keyout", key, "-out", certificate)
    files = [key, certificate, f"ca.crt={certificate}"]
    release.kubectl("create", "secret", "generic", "front", *(f"--from-file={f}" for f in files))


def count_workers(node, url: str) -> int:
    page = node.fetch(f"{url}/metrics")[1]
    return sum(map(int, re.findall(r"^deltad_workers{.*} (\d+)$", page, re.MULTILINE)))


@pytest.fixture(scope="module", params=["http", "https"])
def running(request, api, image_root, tmp_path_factory):
    """With TLS, each replica is also a group of two."""
    folder = tmp_path_factory.mktemp("node")
    release = Release(api, f"pods-{request.param}", "restricted")
    values = [*example("cpu-demo"), "--set=savedContexts.create=true,monitoring.alerts=true"]
    if request.param == "https":
        add_certificate(release, folder)
        values += ["--set=tls.existingSecret=front,tls.serverName=deltad.test"]
        values += ["--set=prefill.stages=2,decode.expertParallel=2"]
    release.apply(*values)
    pods = {"coordinator": release.pod("coordinator")}
    for role in ["prefill", "decode"]:
        # The leader comes last, so the others start before its name exists.
        pods |= reversed(
            {f"{role}-{n}": pod for n, pod in enumerate(release.replica(role))}.items()
        )
    with Node(release, image_root, folder) as node:
        # As in a real install, the coordinator starts before the pools' names exist.
        containers = {name: node.start(pod) for name, pod in pods.items()}
        node.await_probe(pods["coordinator"], containers["coordinator"], "startupProbe")
        assert not node.probe(pods["coordinator"], "readinessProbe")
        for name in reversed(pods):
            for kind in ["startupProbe", "readinessProbe", "livenessProbe"]:
                node.await_probe(pods[name], containers[name], kind)
            node.publish(pods[name])
        url = f"{request.param}://{node.address(pods['coordinator'])}:8000"
        # It is ready with one decode worker, and finds the others at its next look-up.
        wait_until(lambda: count_workers(node, url) == len(pods) - 1, "every worker to join")
        yield SimpleNamespace(release=release, node=node, pods=pods, url=url)

        for name, container in containers.items():
            # One rank's signal drains its whole group.
            has_left = name.endswith("-0") and f"{name[:-2]}-1" in containers
            assert (container.wait() if has_left else container.terminate()) == 0, container.log
            assert all(json.loads(line) for line in container.log.splitlines())


def test_helm_test_gets_an_answer_whose_state_crossed_between_pods(running):
    container = running.node.start(running.release.test_pod())
    assert container.wait() == 0, container.log
    assert "demo model" in container.log
    assert " MB by tcp" in container.log


def test_only_a_client_with_the_key_is_served(running):
    [keys] = running.release.get("secrets", "coordinator")
    key = base64.b64decode(keys["data"]["api-key"]).decode()
    messages = [{"role": "user", "content": "Hello"}]
    body = {"model": "deltad-demo", "messages": messages, "temperature": 0}
    request = [f"{running.url}/v1/chat/completions", "--json", json.dumps(body)]
    assert running.node.fetch(*request)[0] == 401
    status, answer = running.node.fetch(*request, "--header", f"Authorization: Bearer {key}")
    assert status == 200
    assert json.loads(answer)["choices"][0]["message"]["content"]
    assert not any(key in container.log for container in running.node.containers)


def test_a_peer_with_no_certificate_is_refused(running):
    url = f"https://{running.node.address(running.pods['decode-0'])}:50052/"
    post = ["--http2", "--data", "", "--header", "content-type: application/grpc"]
    assert running.node.fetch(url, *post)[0] == 0
    [ours] = running.node.folder.glob("0-cluster")
    certificate = ["--cert", ours / "tls.crt", "--key", ours / "tls.key"]
    assert running.node.fetch(url, *post, *certificate)[0] == 200


def test_the_alerts_and_the_dashboard_name_metrics_that_exist(running):
    [rules] = running.release.get("prometheusrules")
    text = json.dumps(rules["spec"]) + (CHART / "files/dashboard.json").read_text()
    names = {name.removesuffix("_bucket") for name in re.findall(r"(?:vllm:|deltad_)\w+", text)}
    page = running.node.fetch(f"{running.url}/metrics")[1]
    assert len(names) > 10
    assert names <= set(re.findall(r"^# TYPE (\S+)", page, re.MULTILINE))


def test_an_rdma_worker_gets_ipc_lock_and_names_a_missing_device(api, image_root, tmp_path):
    release = Release(api, "pods-rdma", "privileged")
    rdma = "--set=transport.kind=rdma,transport.rdmaResource=rdma/test"
    release.apply(*example("cpu-demo"), rdma)
    pod = release.pod("decode")
    launcher = pod["spec"]["containers"][0]["command"][:-1]
    with Node(release, image_root, tmp_path) as node:
        status = node.start(pod, [*launcher, "cat", "/proc/self/status"])
        assert status.wait() == 0, status.log
        assert int(re.search(r"CapEff:\s+(\w+)", status.log)[1], 16) == 1 << CAP_IPC_LOCK

        worker = node.start(pod)
        assert worker.wait() == 1
        assert "there is no RDMA device" in worker.log.splitlines()[-1]


def test_a_pod_that_is_not_ready_yet_stops_when_told_to(api, image_root, tmp_path):
    release = Release(api, "pods-early", "restricted")
    release.apply(*example("cpu-demo"), "--set=decode.expertParallel=2,startupSeconds=3600")
    with Node(release, image_root, tmp_path) as node:
        alone = node.start(release.replica("decode")[0])
        wait_until(lambda: "meeting the group" in alone.log, "the worker to start")
        assert alone.terminate() == 128 + signal.SIGTERM
