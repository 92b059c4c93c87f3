"""A real Kubernetes control plane on loopback. It has no nodes, so its pods stay Pending."""

import contextlib
import copy
import json
import re
import secrets
import socket
import subprocess
from pathlib import Path

from client import wait_until
from shell import ROOT, run

TOOLS = ["etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "helm"]
CHART = ROOT / "helm"
EXAMPLES = sorted(path.stem for path in (CHART / "examples").glob("*.yaml"))
IMAGE = "--set=image.repository=localhost/deltad"
OPERATOR_KINDS = {
    "ServiceMonitor": "monitoring.coreos.com",
    "PrometheusRule": "monitoring.coreos.com",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io",
}


def example(name: str) -> list[str]:
    return [f"--values={CHART}/examples/{name}.yaml", IMAGE]


def arguments_of(container: dict) -> list[str]:
    """With each $(NAME) replaced, as by a kubelet."""
    values = {each["name"]: each["value"] for each in container.get("env", [])}
    return [re.sub(r"\$\((\w+)\)", lambda found: values[found[1]], a) for a in container["args"]]


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def operator_kind(kind: str, group: str) -> dict:
    """Stands for an operator's kind, and accepts any contents."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


class ApiServer:
    def __init__(self, folder: Path):
        self.folder = folder
        self.config = f"--kubeconfig={folder}/config"
        self.processes: list[subprocess.Popen] = []

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        for process in self.processes:
            process.kill()
            process.wait()

    def spawn(self, *command: str) -> None:
        with (self.folder / f"{command[0]}.log").open("w") as log:
            self.processes.append(subprocess.Popen(command, stdout=log, stderr=log))

    def start(self) -> None:
        folder = self.folder
        store_port, peer_port, port = free_ports(3)
        store = f"http://127.0.0.1:{store_port}"
        token = secrets.token_hex()
        (folder / "tokens").write_text(f"{token},tester,1,system:masters\n")
        run("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
        self.write_config(port, token)
        self.spawn(
            "etcd",
            f"--data-dir={folder}/etcd",
            "--unsafe-no-fsync",
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
        )
        self.spawn(
            "kube-apiserver",
            f"--etcd-servers={store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port}",
            "--endpoint-reconciler-type=none",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder}/tokens",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={folder}/accounts.key",
            f"--service-account-signing-key-file={folder}/accounts.key",
            "--service-account-issuer=https://localhost",
            "--service-cluster-ip-range=10.96.0.0/24",
        )
        ready = ["kubectl", self.config, "get", "--raw=/readyz"]
        wait_until(
            lambda: subprocess.run(ready, capture_output=True).returncode == 0,
            f"the API server, whose log is in {folder}",
        )
        self.spawn(
            "kube-controller-manager",
            self.config,
            "--leader-elect=false",
            "--secure-port=0",
            "--controllers=serviceaccount,deployment,replicaset,job",
        )
        for kind, group in OPERATOR_KINDS.items():
            self.kubectl("create", "--filename=-", stdin=json.dumps(operator_kind(kind, group)))
        versions = {f"{group}/v1" for group in OPERATOR_KINDS.values()}
        wait_until(lambda: versions <= set(self.kubectl("api-versions").split()), "those kinds")

    def write_config(self, port: int, token: str) -> None:
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (self.folder / "config").touch(0o600)
        (self.folder / "config").write_text(json.dumps(config))

    def kubectl(self, *arguments, **options) -> str:
        return run(
            "kubectl", self.config, f"--cache-dir={self.folder}/cache", *arguments, **options
        )


class Release:
    """The chart, in a namespace of its own that enforces a Pod Security level."""

    def __init__(self, api: ApiServer, namespace: str, security: str):
        self.api = api
        self.namespace = namespace
        api.kubectl("create", "namespace", namespace)
        api.kubectl(
            "label", "namespace", namespace, f"pod-security.kubernetes.io/enforce={security}"
        )

    def kubectl(self, *arguments, **options) -> str:
        return self.api.kubectl(f"--namespace={self.namespace}", *arguments, **options)

    def helm(self, *arguments) -> str:
        return run("helm", self.api.config, f"--namespace={self.namespace}", *arguments)

    def apply(self, *values: str) -> None:
        self.helm("upgrade", "--install", "demo", CHART, *values)

    def get(self, kind: str, component: str = "") -> list[dict]:
        selector = f"app.kubernetes.io/component={component}" if component else "!owner"
        return json.loads(self.kubectl("get", kind, "--output=json", "--selector", selector))[
            "items"
        ]

    def pod(self, component: str) -> dict:
        """One that the controllers made, and that admission let in."""
        return wait_until(lambda: self.get("pods", component), f"a {component} pod")[0]

    def replica(self, component: str) -> list[dict]:
        """One pod, or a group's, made as LeaderWorkerSet's controller would make its first."""
        groups = self.get("leaderworkersets", component)
        if not groups:
            return [self.pod(component)]
        name, group = groups[0]["metadata"]["name"], groups[0]["spec"]["leaderWorkerTemplate"]
        wait_until(lambda: self.get("serviceaccounts"), "the default service account")
        pods = []
        for rank in range(group["size"]):
            pod = {"apiVersion": "v1", "kind": "Pod"} | copy.deepcopy(group["workerTemplate"])
            pod["metadata"]["name"] = f"{name}-0-{rank}" if rank else f"{name}-0"
            pod["spec"]["subdomain"] = name
            pod["spec"]["containers"][0].setdefault("env", [])[:0] = [
                {"name": "LWS_LEADER_ADDRESS", "value": f"{name}-0.{name}.{self.namespace}"},
                {"name": "LWS_WORKER_INDEX", "value": str(rank)},
            ]
            create = ["create", "--filename=-", "--output=json", "--dry-run=server"]
            pods.append(json.loads(self.kubectl(*create, stdin=json.dumps(pod))))
        return pods

    def test_pod(self) -> dict:
        hooks = self.helm("get", "hooks", "demo")
        return json.loads(self.kubectl("create", "--filename=-", "--output=json", stdin=hooks))
