"""What bounds the gRPC front's connections and memory."""

import contextlib
import resource
import socket
import struct

import grpc
from client import PATIENCE_S, Client, refused, wait_until
from web import send

DATA, HEADERS, RESET, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
ACK, END_HEADERS = 1, 4
FRAME_BYTES = 16384
FIRST_WINDOW = 65535


def dial(server) -> socket.socket:
    host, port = server.grpc.rsplit(":", 1)
    return socket.create_connection((host, int(port)), PATIENCE_S)


def is_greeted(connection: socket.socket) -> bool:
    """An HTTP/2 server speaks first."""
    return connection.recv(1) != b""


def serve_with_400_files(launch):
    server = launch.serve("--prefill=0", within=["prlimit", "--nofile=400"])
    assert server.is_serving()
    return server


def is_accepting(server) -> bool:
    with dial(server) as connection:
        return is_greeted(connection)


def test_past_the_limit_connections_are_closed_and_the_rest_goes_on(launch):
    server = serve_with_400_files(launch)
    with contextlib.ExitStack() as stack:
        greeted = sum(is_greeted(stack.enter_context(dial(server))) for _ in range(450))
        assert 250 < greeted < 300
        assert server.log.count("refusing gRPC connections at the limit of 300") == 1
        assert send(server, "GET", "/health")[0] == 200
        assert server.generate(text="a", max_tokens=1).tokens
    wait_until(lambda: is_accepting(server), "room for a connection")


def test_it_listens_again_after_running_out_of_descriptors(launch):
    server = serve_with_400_files(launch)
    # Below what it has open already.
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (3, 400))
    with dial(server):
        for _ in range(5):
            assert server.is_serving()  # So gRPC has polled, and met the new connection.
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (400, 400))
    assert is_accepting(server)


def test_a_compressed_request_is_refused(scripted):
    stub = scripted.channel.unary_unary("/deltad.v1.Tokenizer/Tokenize")
    with refused("UNIMPLEMENTED", "gzip"):
        stub(b"\x0a\x7f" + b"a" * 127, compression=grpc.Compression.Gzip, timeout=PATIENCE_S)


class Upload:
    """A call whose message never ends, which no gRPC library would send."""

    def __init__(self, connection: socket.socket):
        self.connection = connection
        self.incoming = connection.makefile("rb")
        self.windows = [FIRST_WINDOW, FIRST_WINDOW]  # Of the connection, and of stream 1.
        self.initial_window = FIRST_WINDOW
        self.reset_code = None
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self.write(SETTINGS)
        headers = {":method": "POST", ":scheme": "http", ":authority": "test"}
        headers |= {":path": "/deltad.v1.Tokenizer/Tokenize", "te": "trailers"}
        headers |= {"content-type": "application/grpc"}
        block = "".join(f"\0{len(k):c}{k}{len(v):c}{v}" for k, v in headers.items())
        self.write(HEADERS, END_HEADERS, 1, block.encode())
        self.send(struct.pack(">BI", 0, 2**32 - 1))

    def write(self, kind: int, flags=0, stream=0, body=b"") -> None:
        head = len(body).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream)
        self.connection.sendall(head + body)

    def read(self) -> None:
        length = int.from_bytes(self.incoming.read(3), "big")
        kind, flags, stream = struct.unpack(">BBI", self.incoming.read(6))
        body = self.incoming.read(length)
        if kind == WINDOW_UPDATE:
            self.windows[stream] += int.from_bytes(body, "big")
        elif kind == RESET:
            self.reset_code = int.from_bytes(body, "big")
        elif kind == PING and not flags & ACK:
            self.write(PING, ACK, 0, body)
        elif kind == SETTINGS and not flags & ACK:
            window = dict(struct.iter_unpack(">HI", body)).get(4, self.initial_window)
            self.windows[1] += window - self.initial_window
            self.initial_window = window
            self.write(SETTINGS, ACK)

    def send(self, data: bytes) -> None:
        while data and self.reset_code is None:
            room = min(*self.windows, len(data))
            if room > 0:
                self.write(DATA, 0, 1, data[:room])
                self.windows = [window - room for window in self.windows]
                data = data[room:]
            else:
                self.read()


def test_an_upload_is_ended_at_the_memory_limit(launch):
    server = launch.serve("--prefill=0")
    limit = 2 << 30
    sent = 0
    with dial(server) as connection:
        upload = Upload(connection)
        while upload.reset_code is None:
            assert sent < 1.1 * limit
            upload.send(bytes(FRAME_BYTES))
            sent += FRAME_BYTES
    assert sent > limit / 4
    wait_until(lambda: is_accepting(server), "the memory to be free again")
    assert Client(server.build, server.grpc).generate(text="a", max_tokens=1).tokens
