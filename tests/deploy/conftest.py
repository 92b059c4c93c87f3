import os
import shutil
import subprocess
from pathlib import Path

import pytest
from guest import Guest, can_boot
from kube import TOOLS, ApiServer
from shell import ROOT, needs, needs_root, run


@pytest.fixture(scope="session", autouse=True)
def guest(request, build, tmp_path_factory):
    """Starts before the first test here, since it takes as long as all the others together."""
    if can_boot() and any("records" in item.fixturenames for item in request.session.items):
        running = Guest(build, tmp_path_factory.mktemp("guest"))
        request.addfinalizer(running.stop)
        return running
    return None


@pytest.fixture(scope="session")
def package(build, tmp_path_factory) -> Path:
    """The Debian package of the build under test, alone in its folder."""
    work = tmp_path_factory.mktemp("cpack")
    run("cpack", "--config", build / "CPackConfig.cmake", "-B", work)
    [made] = work.glob("*.deb")
    return Path(shutil.move(made, tmp_path_factory.mktemp("package")))


def base_system() -> Path:
    """Debian 12 from its packages, so that no registry is needed. It is kept between runs."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "deltad-tests/base"
    if not cache.exists():
        unfinished = cache.with_suffix(".new")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        run("debootstrap", "--variant=minbase", "bookworm", unfinished)
        run("chroot", unfinished, "apt-get", "clean")
        unfinished.rename(cache)
    return cache


@pytest.fixture(scope="session")
def buildah(tmp_path_factory):
    needs("buildah", "debootstrap")
    needs_root()
    store = tmp_path_factory.mktemp("images")
    command = [
        "buildah",
        "--storage-driver=overlay",
        f"--root={store}/root",
        f"--runroot={store}/run",
    ]
    yield lambda *arguments: run(*command, *arguments).strip()
    subprocess.run([*command, "rm", "--all"], capture_output=True)
    shutil.rmtree(store)


@pytest.fixture(scope="session")
def image_root(buildah, package) -> Path:
    """The files of the CPU image, built from its Dockerfile."""
    base = buildah("from", "scratch")
    buildah("add", base, base_system(), "/")
    buildah("commit", "--rm", base, "localhost/base")
    buildah(
        "bud",
        "--isolation=chroot",
        "--pull-never",
        "--build-arg=BASE=localhost/base",
        f"--build-context=package={package.parent}",
        f"--file={ROOT}/deploy/Dockerfile.cpu",
        "--tag=localhost/deltad",
        ROOT,
    )
    return Path(buildah("mount", buildah("from", "--pull-never", "localhost/deltad")))


@pytest.fixture(scope="session")
def api(tmp_path_factory):
    needs(*TOOLS)
    with ApiServer(tmp_path_factory.mktemp("kube")) as server:
        yield server
