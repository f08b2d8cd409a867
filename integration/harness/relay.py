"""A TCP relay that stands for an unreliable network."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable

from .process import free_port
from .waiting import PATIENCE, wait_until


class Relay:
    """Passes connections from its own port on to a loopback port."""

    def __init__(self, target_port: int) -> None:
        self.target_port = target_port
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.held = b""
        """The pieces read from clients since the latest `hold()`, and not yet passed on."""
        self.held_answers = b""
        """Likewise for the pieces read from the target."""
        self.edit: Callable[[bytes], bytes] = lambda piece: piece
        """Sees each piece read from a client, and gives what is passed on in its place."""
        self.edit_answer: Callable[[bytes], bytes] = lambda piece: piece
        """Likewise for the pieces read from the target."""
        self._requests_flow = threading.Event()
        self._answers_flow = threading.Event()
        self._steps = threading.Semaphore(0)
        self._lock = threading.Lock()
        self._sockets: list[socket.socket] = []
        self.heal()
        self._listener = socket.create_server(("127.0.0.1", self.port))
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> "Relay":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def hold(self, requests: bool = True, answers: bool = True) -> None:
        """Delays the bytes of either direction until `heal()`. Connections stay open."""
        self.held = self.held_answers = b""
        for flow, held in [(self._requests_flow, requests), (self._answers_flow, answers)]:
            if held:
                flow.clear()
            else:
                flow.set()

    def pass_until(self, marker: bytes) -> None:
        """Passes held requests on one piece at a time, until the piece held has `marker` in it."""
        deadline = time.monotonic() + PATIENCE
        what = f"a request with {marker!r}"
        while marker not in wait_until(lambda: self.held, what):
            assert time.monotonic() < deadline, f"waited {PATIENCE:g} s for {what}"
            self.held = b""
            self._steps.release()

    def cut(self) -> None:
        """Ends every connection, losing what was held, and each new one until `heal()`."""
        with self._lock:
            self._cut = True
            _end(*self._sockets)
            self._sockets.clear()

    def heal(self) -> None:
        self._cut = False
        self.hold(requests=False, answers=False)

    def close(self) -> None:
        _end(self._listener)
        self._listener.close()
        self.cut()
        self.hold(requests=False, answers=False)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        target = ("127.0.0.1", self.target_port)
        with client, contextlib.suppress(OSError), socket.create_connection(target) as server:
            with self._lock:
                if self._cut:
                    return
                self._sockets += [client, server]
            answers = threading.Thread(
                target=self._pump, args=(server, client, self._answers_flow), daemon=True
            )
            answers.start()
            self._pump(client, server, self._requests_flow)
            answers.join()

    def _pump(self, source: socket.socket, sink: socket.socket, flow: threading.Event) -> None:
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if flow is self._requests_flow:
                    data = self.edit(data)
                    if not flow.is_set():
                        self.held += data
                        while not (flow.is_set() or self._steps.acquire(timeout=0.01)):
                            pass
                else:
                    data = self.edit_answer(data)
                    if not flow.is_set():
                        self.held_answers += data
                        flow.wait()
                sink.sendall(data)
        flow.wait()
        _end(source, sink)


def _end(*sockets: socket.socket) -> None:
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
