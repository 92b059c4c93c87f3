"""The HTTP server, as clients that are slow, large or gone meet it."""

import json
import socket
import ssl
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import openai
import pytest
from client import wait_until
from scripted import LENGTH, ScriptedWorker
from web import completion_bytes, connect, post, read_response, sdk_for, send

BODY_LIMIT = 64 << 20
HEAD = b"POST /tokenize HTTP/1.1\r\nHost: x\r\n"


def test_a_chunked_body_may_be_cut_anywhere(scripted):
    body = '{"prompt": "삼겹살"}'.encode()
    status, reply = send(scripted, "POST", "/tokenize", (bytes([byte]) for byte in body))
    assert (status, reply) == (200, post(scripted, "/tokenize", prompt="삼겹살"))


def test_expect_100_continue(scripted):
    with connect(scripted) as connection:
        connection.sendall(HEAD + b"Expect: 100-continue\r\nContent-Length: 14\r\n\r\n")
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(b'{"prompt":"a"}')
        assert json.load(read_response(connection))["count"] == 1


@pytest.mark.parametrize("expect", [b"", b"Expect: 100-continue\r\n"])
def test_a_long_body_is_refused_before_it_is_sent(scripted, expect):
    with connect(scripted) as connection:
        connection.sendall(HEAD + expect + b"Content-Length: %d\r\n\r\n" % (BODY_LIMIT + 1))
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize("chunked", [False, True])
def test_a_client_that_sends_it_anyway_learns_the_limit(scripted, chunked):
    body = bytes(BODY_LIMIT + 1)
    status, reply = send(scripted, "POST", "/tokenize", iter([body]) if chunked else body)
    assert status == 413 and str(BODY_LIMIT) in reply["error"]["message"]


def test_stalled_uploads_shut_out_only_large_bodies(scripted):
    def status_of(padding: int):
        status, reply = send(scripted, "POST", "/tokenize", b'{"prompt":"a"}' + b" " * padding)
        assert status == 200 or f"limit of {1 << 30} bytes" in reply["error"]["message"]
        return status

    with ExitStack() as stack:
        for _ in range(16):
            connection = stack.enter_context(connect(scripted))
            connection.sendall(HEAD + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n" % BODY_LIMIT)
            connection.sendall(bytes(BODY_LIMIT))
        # A large body sent any sooner could take the room of the uploads' last bytes.
        wait_until(lambda: unread_bytes(scripted) == 0, "the server to read the uploads")
        assert (status_of(100_000), status_of(60_000)) == (429, 200)
    wait_until(lambda: status_of(100_000) == 200, "the budget to be free again")


def unread_bytes(server) -> int:
    """In the kernel's queues, on either side of the server's HTTP connections."""
    port = f":{int(server.http.rsplit(':', 1)[1]):04X}"
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    queues = [row[4] for row in rows if row[1].endswith(port) or row[2].endswith(port)]
    return sum(int(size, 16) for queue in queues for size in queue.split(":"))


def test_past_the_connection_limit_only_probes_are_answered(launch):
    server = launch.serve("--prefill=0", within=["prlimit", "--nofile=400"])
    with ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(connect(server))
        status, reply = send(server, "GET", "/v1/models")
        assert status == 503 and "limit of 200 connections" in reply["error"]["message"]
        assert send(server, "GET", "/health")[0] == 200 and server.is_serving()
    wait_until(lambda: send(server, "GET", "/v1/models")[0] == 200, "room for a connection")


def test_a_reply_too_large_to_gather_is_refused_and_its_work_cancelled(scripted):
    body = {"prompt": "the state " * 500_000, "echo": True, "n": 128}
    status, reply = send(scripted, "POST", "/v1/completions", body, {"X-Request-Id": "large"})
    assert status == 400 and f"limit of {512 << 20} bytes" in reply["error"]["message"]
    scripted.wait_for_log("request large cancelled")
    scripted.worker.say("a")
    post(scripted, "/v1/completions", prompt="a")  # The worker has now seen all that came before.


def test_a_compressed_body_is_refused_by_name(scripted):
    status, reply = send(scripted, "POST", "/tokenize", b"\x1f\x8b", {"Content-Encoding": "gzip"})
    assert status == 415 and "Content-Encoding" in reply["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens", [0, 2])
@pytest.mark.parametrize("reset", [False, True])
def test_a_hang_up_cancels_the_work(scripted, stream, tokens, reset):
    with connect(scripted) as connection:
        connection.sendall(completion_bytes(prompt="a", stream=stream))
        run = scripted.worker.next_run()
        scripted.worker.emit(run.sequences[0].id, [5] * tokens)
        if reset:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif stream:
            assert read_response(connection).status == 200
    scripted.worker.wait_for_cancel(run)


def holds(server, inode: str) -> bool:
    for link in Path(f"/proc/{server.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if link.readlink().name == f"socket:[{inode}]":
                return True
    return False


def accepted_inode(connection: socket.socket) -> str | None:
    """Of the server's end."""
    ports = [f"{end[1]:04X}" for end in (connection.getpeername(), connection.getsockname())]
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    inodes = (row[9] for row in rows if [row[1][-4:], row[2][-4:]] == ports)
    return next((inode for inode in inodes if inode != "0"), None)


@pytest.mark.parametrize("moment", ["headers", "body", "request", "stream"])
def test_a_hang_up_frees_the_socket_before_any_idle_time_out(scripted, moment):
    data = completion_bytes(prompt="a", stream=True)
    with connect(scripted) as older:
        with connect(scripted) as connection:
            inode = wait_until(lambda: accepted_inode(connection), "the server to accept")
            if moment == "stream":
                connection.sendall(data)
                scripted.worker.emit(scripted.worker.next_run().sequences[0].id, [5])
                assert read_response(connection).status == 200
            else:  # These bytes are held back, and arrive together with the end.
                sent = {"headers": data[:10], "body": data[:-1], "request": HEAD + b"\r\n"}
                connection.sendall(sent[moment], socket.MSG_MORE)
        wait_until(lambda: not holds(scripted, inode), "the socket to be closed")
        older.sendall(b"GET /livez HTTP/1.1\r\nHost: x\r\n\r\n")
        assert read_response(older).status == 200


def test_a_client_that_has_closed_its_sending_side_gets_a_ready_reply(scripted):
    with connect(scripted) as connection:
        connection.sendall(b"GET /livez HTTP/1.1\r\nHost: x\r\n\r\n", socket.MSG_MORE)
        connection.shutdown(socket.SHUT_WR)
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 200")


def test_a_second_request_on_the_connection_is_no_hang_up(scripted):
    with connect(scripted) as connection:
        connection.sendall(completion_bytes(prompt="a", max_tokens=1))
        run = scripted.worker.next_run()
        connection.sendall(b"GET /livez HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")
        assert send(scripted, "GET", "/health")[0] == 200
        scripted.worker.emit(run.sequences[0].id, [5], LENGTH)
        assert connection.makefile("rb").read().count(b"HTTP/1.1 200") == 2


def test_a_slow_reader_is_cut_off_and_delays_nobody(scripted):
    worker = scripted.worker
    with connect(scripted) as slow:
        slow.sendall(completion_bytes(prompt="a", stream=True, max_tokens=1_000_000, logprobs=0))
        sequence = worker.next_run().sequences[0].id
        worker.say("fine")
        batches = 0
        while sequence not in worker.cancelled:
            assert (batches := batches + 1) < 100
            worker.emit(sequence, [5] * 4000)
            assert post(scripted, "/v1/completions", prompt="a")["choices"][0]["text"] == "fine"
        last = read_response(slow).read().rsplit(b"data: ", 1)[1]
        assert "4194304 bytes unread" in json.loads(last)["error"]["message"]


def test_a_failure_in_a_stream_reaches_the_sdk(scripted):
    with sdk_for(scripted) as sdk:
        stream = sdk.completions.create(model="test", prompt="a", stream=True)
        sequence = scripted.worker.next_run().sequences[0].id
        scripted.worker.outbox.put([{"id": sequence, "ended": {"status": 13, "message": "NaN"}}])
        with pytest.raises(openai.APIError, match="NaN"):
            list(stream)


def test_health_answers_throughout_eight_long_prompts_and_a_silent_prefill(scripted):
    prompts = [f"{i} " + "the state " * 500_000 for i in range(8)] + [[767] * (1 << 20)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = [pool.submit(post, scripted, "/v1/completions", prompt=p) for p in prompts]

        def all_have_arrived():
            assert send(scripted, "GET", "/health")[0] == 200 and scripted.is_serving()
            assert not any(reply.done() and reply.result() for reply in replies)
            return scripted.worker.runs.qsize() == len(prompts)

        try:
            wait_until(all_have_arrived, "the prompts to reach the worker")
        finally:
            for run in scripted.worker.runs.queue:
                scripted.worker.emit(run.sequences[0].id, [5] * 16, LENGTH)
        assert replies[-1].result()["usage"]["prompt_tokens"] == 1 << 20


def test_the_request_id_is_repeated_only_if_it_is_harmless(scripted):
    scripted.worker.say("a")
    with sdk_for(scripted) as sdk:
        for given, kept in [("trace-7", True), ('a"b', False)]:
            reply = sdk.completions.create(
                model="test", prompt="a", extra_headers={"X-Request-Id": given}
            )
            assert (reply._request_id == given) == kept and reply.id == f"cmpl-{reply._request_id}"
            scripted.wait_for_log(f"request {reply._request_id} done")


def test_only_probes_need_no_key_and_health_needs_a_worker(launch):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        server = launch.start("--api-key=secret", workers=[f"127.0.0.1:{silent.getsockname()[1]}"])
        server.connect()
        assert [send(server, "GET", path)[0] for path in ("/livez", "/health")] == [200, 503]
        assert "vllm:num_requests_running" in server.metrics_page()
        for path in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/v1/contexts"):
            assert send(server, "POST", path, bytes(8 << 20))[0] == 401
        with sdk_for(server, "wrong") as sdk, pytest.raises(openai.AuthenticationError):
            sdk.models.list()
        with sdk_for(server, "secret") as sdk:
            assert len(sdk.models.list().data) == 1


def test_a_stream_and_a_hang_up_over_tls(build, model, launch, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True)
    worker = ScriptedWorker(build, model)
    server = launch.serve(f"--tls-cert={certificate}", f"--tls-key={key}", workers=[worker])
    server.http = server.http.replace("http:", "https:")
    trust = ssl.create_default_context(cafile=certificate)
    with trust.wrap_socket(connect(server), server_hostname="127.0.0.1") as connection:
        connection.sendall(completion_bytes(prompt="a"))
        run = worker.next_run()
    worker.wait_for_cancel(run)

    worker.say("private")
    with sdk_for(server, verify=trust) as sdk:
        chunks = sdk.completions.create(model="", prompt="a " * 10000, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == "private"


def test_stopping_with_open_requests_tells_their_clients(build, model, launch):
    worker = ScriptedWorker(build, model)
    server = launch.serve("--grace-period=0.1", workers=[worker])
    with connect(server) as streamed, connect(server) as whole, connect(server) as uploading:
        uploading.sendall(HEAD + b"Content-Length: 9\r\n\r\n{")
        for connection in (streamed, whole):
            connection.sendall(completion_bytes(prompt="a", stream=connection is streamed))
            worker.next_run()
        assert server.stop() == 0
        assert b'data: {"error"' in read_response(streamed).read()
        assert read_response(whole).status == 503
