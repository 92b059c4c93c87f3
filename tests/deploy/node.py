"""Stands in for a kubelet: runs the API server's pods from the image's files, each in namespaces of
its own, with its command, environment, user, capabilities, secrets and read-only root."""

import base64
import contextlib
import os
import shlex
import signal
import subprocess
from pathlib import Path

from client import PATIENCE_S, wait_until
from kube import Release, arguments_of
from shell import run

IMAGE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Container:
    def __init__(self, command: list, environment: dict, log_path: Path):
        self.log_path = log_path
        with log_path.open("w") as log:
            self.process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def wait(self) -> int:
        return self.process.wait(PATIENCE_S)

    def terminate(self) -> int:
        """Signals the container's process 1, as a kubelet does."""
        pid = self.process.pid
        os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text()), signal.SIGTERM)
        return self.wait()


class Node:
    """Its pods share a bridge in a namespace that has no other way out."""

    def __init__(self, release: Release, root: Path, folder: Path):
        self.release = release
        self.root = root
        self.folder = folder
        self.hub = f"deltad-{os.getpid()}-{release.namespace}"
        self.addresses: dict[str, str] = {}
        self.containers: list[Container] = []
        self.cleanup = contextlib.ExitStack()
        self.hosts = folder / "hosts"
        self.hosts.write_text("127.0.0.1 localhost\n")
        self.hosts.chmod(0o644)
        (root / "etc/host.conf").write_text("multi on\n")  # As DNS gives all of a name's addresses.

    def __enter__(self):
        self.add_namespace(self.hub)
        run("ip", "-n", self.hub, "link", "add", "pods", "up", "type", "bridge")
        run("ip", "-n", self.hub, "address", "add", "192.0.2.1/24", "dev", "pods")
        return self

    def __exit__(self, *exception):
        for container in self.containers:
            container.process.kill()
            container.wait()
            print(f"---- {container.log_path}\n{container.log[-3000:]}")
        self.cleanup.close()

    def add_namespace(self, name: str) -> None:
        run("ip", "netns", "add", name)
        self.cleanup.callback(run, "ip", "netns", "delete", name)
        run("ip", "-n", name, "link", "set", "lo", "up")

    def network_of(self, pod: dict) -> str:
        name = pod["metadata"]["name"]
        namespace = f"{self.hub}-{name}"
        if name not in self.addresses:
            number = len(self.addresses) + 2
            self.addresses[name] = f"192.0.2.{number}"
            self.add_namespace(namespace)
            peer = ["peer", "name", "eth0", "netns", namespace]
            link = ["link", "add", f"pod{number}", "master", "pods", "up", "type", "veth"]
            run("ip", "-n", self.hub, *link, *peer)
            run("ip", "-n", namespace, "address", "add", f"192.0.2.{number}/24", "dev", "eth0")
            run("ip", "-n", namespace, "link", "set", "eth0", "up")
            if subdomain := pod["spec"].get("subdomain"):
                self.add_name(pod, f"{name}.{subdomain}.{self.release.namespace}")
        return namespace

    def add_name(self, pod: dict, name: str) -> None:
        with self.hosts.open("a") as hosts:
            hosts.write(f"{self.address(pod)} {name}\n")

    def address(self, pod: dict) -> str:
        return self.addresses[pod["metadata"]["name"]]

    def make_volume(self, pod: dict, volume: dict) -> Path:
        folder = self.folder / f"{len(self.containers)}-{volume['name']}"
        folder.mkdir()
        folder.chmod(0o777)
        if source := volume.get("secret"):
            name = source["secretName"]
            [data] = [
                s["data"] for s in self.release.get("secrets") if s["metadata"]["name"] == name
            ]
            for item in source.get("items", [{"key": key, "path": key} for key in data]):
                path = folder / item["path"]
                path.write_bytes(base64.b64decode(data[item["key"]]))
                path.chmod(source["defaultMode"])
                os.chown(path, 0, pod["spec"]["securityContext"]["fsGroup"])
        return folder

    def mounts(self, pod: dict) -> list[list]:
        [container] = pod["spec"]["containers"]
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        root = self.root
        steps = [
            ["mount", "--bind", root, root],
            ["mount", "-t", "proc", "proc", root / "proc"],
            ["mount", "-t", "sysfs", "-o", "ro", "sysfs", root / "sys"],
            ["mount", "-t", "tmpfs", "-o", "mode=755", "dev", root / "dev"],
            ["cp", "--archive", "/dev/null", "/dev/urandom", root / "dev"],
            ["touch", root / "etc/hosts"],
            ["mount", "--bind", self.hosts, root / "etc/hosts"],
            ["mount", "--bind", "/dev/null", root / "etc/resolv.conf"],
        ]
        for mount in container["volumeMounts"]:
            source = self.make_volume(pod, volumes[mount["name"]])
            mode = "ro" if mount.get("readOnly") else "rw"
            steps += [
                ["mount", "--mkdir", "--bind", "-o", mode, source, f"{root}{mount['mountPath']}"]
            ]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        return [*steps, ["mount", "-o", "remount,bind,ro", root]]

    def start(self, pod: dict, command: list | None = None) -> Container:
        """Runs the pod's container, or another command in its place."""
        [container] = pod["spec"]["containers"]
        user = pod["spec"]["securityContext"]
        added = container["securityContext"]["capabilities"].get("add", [])
        confine = [
            "setpriv",
            f"--reuid={user['runAsUser']}",
            f"--regid={user['runAsGroup']}",
            "--clear-groups",
            "--no-new-privs",
            "--bounding-set=" + ",".join(["-all", *(f"+{name.lower()}" for name in added)]),
        ]
        command = command or container["command"] + arguments_of(container)
        steps = [*self.mounts(pod), ["exec", "chroot", self.root, *confine, *command]]
        script = "\n".join(shlex.join(map(str, step)) for step in steps)
        isolate = ["ip", "netns", "exec", self.network_of(pod)]
        isolate += ["unshare", "--mount", "--ipc", "--pid", "--kill-child"]
        environment = {"PATH": IMAGE_PATH} | {
            e["name"]: e["value"] for e in container.get("env", [])
        }
        log_path = self.folder / f"{len(self.containers)}-{pod['metadata']['name']}.log"
        self.containers.append(Container([*isolate, "sh", "-ec", script], environment, log_path))
        return self.containers[-1]

    def fetch(self, url: str, *options: str) -> tuple[int, str]:
        """An HTTP status and body, as the node sees them. Like a kubelet, it trusts any server."""
        curl = ["curl", "--silent", "--insecure", "--noproxy", "*", "--write-out", "%{http_code}"]
        command = ["ip", "netns", "exec", self.hub, *curl, *options, url]
        output = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S).stdout
        return int(output[-3:]), output[:-3]

    def probe(self, pod: dict, kind: str) -> bool:
        [container] = pod["spec"]["containers"]
        get = container[kind]["httpGet"]
        [port] = [
            each["containerPort"] for each in container["ports"] if each["name"] == get["port"]
        ]
        return self.fetch(f"{get['scheme']}://{self.address(pod)}:{port}{get['path']}")[0] == 200

    def await_probe(self, pod: dict, container: Container, kind: str) -> None:
        def passes():
            assert container.process.poll() is None, container.log
            return self.probe(pod, kind)

        wait_until(passes, f"the {kind} of {pod['metadata']['name']}")

    def publish(self, pod: dict) -> None:
        """Gives the pod's address to the name of each Service that selects it."""
        for service in self.release.get("services"):
            if service["spec"]["selector"].items() <= pod["metadata"]["labels"].items():
                self.add_name(pod, f"{service['metadata']['name']}.{self.release.namespace}.svc")
