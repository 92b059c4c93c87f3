"""A connection to a worker that a test can cut and mend, with no time-out to wait for."""

import contextlib
import socket
import threading


def shut(*ends: socket.socket) -> None:
    for end in ends:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def carry(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    shut(source, target)


class Cable:
    """Give it to a coordinator in the worker's place."""

    def __init__(self, worker):
        host, port = worker.address.rsplit(":", 1)
        self.target = (host, int(port))
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.lock = threading.Lock()
        self.whole = True
        self.ends: list[socket.socket] = []
        self.threads = [threading.Thread(target=self.accept, daemon=True)]
        self.threads[0].start()

    def accept(self) -> None:
        while True:
            try:
                near, _ = self.listener.accept()
            except OSError:
                return
            with self.lock:
                if not (self.whole and self.join(near)):
                    near.close()

    def join(self, near: socket.socket) -> bool:
        try:
            far = socket.create_connection(self.target)
        except OSError:
            return False
        for pair in ((near, far), (far, near)):
            self.ends.append(pair[0])
            self.threads.append(threading.Thread(target=carry, args=pair, daemon=True))
            self.threads[-1].start()
        return True

    def cut(self) -> None:
        with self.lock:
            self.whole = False
            shut(*self.ends)

    def mend(self) -> None:
        self.whole = True

    def close(self) -> None:
        self.cut()
        shut(self.listener)
        for thread in self.threads:
            thread.join()
        for end in (self.listener, *self.ends):
            end.close()
