"""A deleted context stays deleted, whoever was away at the time."""

import contextlib
import subprocess

import pytest
from attachment import DROP, Attachment, attach
from cable import Cable
from client import PATIENCE_S, refused, wait_until
from web import send

ABORTED = 10


@pytest.fixture
def cable():
    with contextlib.ExitStack() as cables:
        yield lambda worker: cables.enter_context(contextlib.closing(Cable(worker)))


def holders(server) -> dict[str, str]:
    return {each.name: each.worker for each in server.call("Contexts/List").contexts}


def create_on(server, holder) -> None:
    assert server.call("Contexts/Create", name="doc", text="a").worker == holder.address


def cut(server, *cables) -> None:
    for each in cables:
        each.cut()
    away = {each.address for each in cables}
    wait_until(lambda: not away & {each.address for each in server.workers()}, "their loss")


def assert_gone(server, workers: int) -> None:
    server.wait_for_workers(workers)
    assert holders(server) == {}
    server.wait_until_idle()


@pytest.mark.parametrize("restart", ["never", "before the deletion", "after it"])
def test_its_worker_was_away(launch, cable, restart):
    holder, other = cable(launch.worker("decode")), launch.worker("decode")
    server = launch.serve(workers=[holder])
    create_on(server, holder)
    server.stop()
    server = launch.serve(workers=[holder, other])
    server.wait_for_workers(2)
    cut(server, holder)
    wait_until(lambda: holders(server) == {"doc": other.address}, "the new holder")

    if restart == "before the deletion":
        server.stop()
        server = launch.serve(workers=[holder, other])
    deleted = server.call("Contexts/Delete", name="doc")
    if restart == "after it":
        server.stop()
        server = launch.serve(workers=[holder, other])
    holder.mend()
    assert_gone(server, 2)
    assert deleted.unreached_workers == 1

    server.call("Contexts/Create", name="doc", text="a")
    server.stop()
    server = launch.serve(workers=[holder, other])
    server.wait_for_workers(2)
    assert list(holders(server)) == ["doc"]
    assert server.call("Contexts/Delete", name="doc").unreached_workers == 0


def test_the_coordinator_had_never_heard_of_it(launch, cable):
    holder, other = cable(launch.worker("decode")), launch.worker("decode")
    maker = launch.serve(workers=[holder])
    create_on(maker, holder)
    maker.stop()
    holder.cut()
    server = launch.serve(workers=[holder, other])
    with refused("NOT_FOUND", r"'doc' on the workers that could be reached \(1 of 2\)"):
        server.call("Contexts/Delete", name="doc")
    holder.mend()
    assert_gone(server, 2)


@pytest.mark.parametrize("returns_to", ["the holder", "a worker that never had it"])
def test_another_coordinator_was_about_to_compute_it_again(launch, cable, returns_to):
    workers = [launch.worker("decode") for _ in range(2)]
    cables = [cable(worker) for worker in workers]
    cables[1].cut()
    second = launch.serve(workers=cables)
    first = launch.serve(workers=workers)
    first.wait_for_workers(2)
    create_on(second, cables[0])
    cut(second, cables[0])
    wait_until(lambda: "doc" in holders(first), "the first to hear of it")
    first.call("Contexts/Delete", name="doc")
    assert holders(second) == {"doc": ""}
    cables[0 if returns_to == "the holder" else 1].mend()
    assert_gone(second, 1)
    assert_gone(first, 2)


def test_a_worker_refuses_to_finish_one_that_was_deleted_meanwhile(launch):
    keeper = attach(launch)
    deleter = Attachment(launch.build, keeper.grpc)
    keep = {"hold": True, "keep": {"name": "doc"}}
    upkeep = keeper.run([1, 2, 3], await_resume=True, keep_stamp=5, **keep)
    upkeep.wait_for("booked")
    deleter.context(DROP, "doc", stamp=5)
    keeper.send(resume={"id": upkeep.id})
    assert upkeep.wait_for("ended").status == ABORTED
    news = keeper.sequences[0].events
    assert [list(each.stamps) for each in news["buried"]] == [[5]]
    assert not news["context_kept"]
    keeper.keep("doc", [1, 2, 3], keep_stamp=6)


def test_http_and_deltactl_say_that_a_worker_was_away(launch, cable):
    absent = cable(launch.worker("decode"))
    absent.cut()
    server = launch.serve(workers=[absent, launch.worker("decode")])
    for name in ("a", "b"):
        server.call("Contexts/Create", name=name, text="a")
    assert send(server, "DELETE", "/v1/contexts/a") == (200, {"unreached_workers": 1})
    command = [launch.build / "bin/deltactl", "--server", server.grpc, "context", "delete", "b"]
    result = subprocess.run(command, capture_output=True, check=True, timeout=PATIENCE_S)
    assert b"1 of the workers could not be reached" in result.stderr


def test_a_deletion_that_no_worker_heard_fails(launch, cable):
    holder = cable(launch.worker("decode"))
    server = launch.serve(workers=[holder])
    create_on(server, holder)
    cut(server, holder)
    with refused("UNAVAILABLE", "'doc' may come back; delete it again"):
        server.call("Contexts/Delete", name="doc")
    holder.mend()
    assert_gone(server, 1)
