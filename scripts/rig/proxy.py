"""A TCP relay on loopback, for the faults that lie between the worker and a real server."""

import contextlib
import socket
import struct
import threading
import time

from .process import free_port


def reset(connection: socket.socket) -> None:
    """Ends a connection abruptly, and wakes whoever reads it."""
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


class Line:
    """One direction of a network line, which the connections across it share. With no speed, it sets no limit."""

    def __init__(self, mbit: float | None = None) -> None:
        self.mbit, self.carried = mbit, 0
        # A chunk that holds these bytes never arrives.
        self.loses: bytes | None = None
        self._lock, self._busy_until = threading.Lock(), 0.0

    def carry(self, size: int) -> None:
        with self._lock:
            self.carried += size
            if not (mbit := self.mbit):
                return
            # A sleep that overran is made up for, so that the speed is exact.
            self._busy_until = end = max(self._busy_until, time.monotonic() - 0.03) + size * 8e-6 / mbit
        time.sleep(max(0, end - time.monotonic()))


class Listener:
    """Serves each connection on a thread of its own, until closed."""

    def __init__(self) -> None:
        self.port = free_port()
        self.accepted = 0
        self.refusing = False
        self._sockets: set[socket.socket] = set()
        self._listener = socket.create_server(("127.0.0.1", self.port), backlog=4096)
        threading.Thread(target=self._accept, daemon=True).start()

    def serve(self, connection: socket.socket) -> None:
        raise NotImplementedError

    def cut(self) -> None:
        """Ends every open connection."""
        for connection in self._sockets.copy():
            reset(connection)

    def close(self) -> None:
        reset(self._listener)
        self._listener.close()
        self.cut()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                self.accepted += 1
                threading.Thread(target=self._run, args=[connection], daemon=True).start()

    def _run(self, connection: socket.socket) -> None:
        # Wrapping a socket in TLS takes it over, so `cut` gets a duplicate.
        with contextlib.suppress(OSError), connection, connection.dup() as handle:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets.add(handle)
            try:
                if not self.refusing:
                    self.serve(connection)
            finally:
                self._sockets.discard(handle)


class Proxy(Listener):
    def __init__(self, target_port: int, up: Line | None = None, down: Line | None = None) -> None:
        self.up, self.down = up or Line(), down or Line()
        self._target = ("127.0.0.1", target_port)
        self._flowing = threading.Event()
        self._flowing.set()
        super().__init__()
        if up:
            # Like a real line, it holds little.
            self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 << 10)

    def freeze(self) -> None:
        """Holds all bytes, as a stopped server would, while the connections stay open."""
        self._flowing.clear()

    def thaw(self) -> None:
        self._flowing.set()

    def abandon(self) -> None:
        """Freezes the open connections for good, as a failover can, while new ones work."""
        frozen, self._flowing = self._flowing, threading.Event()
        frozen.clear()
        self._flowing.set()

    def serve(self, connection: socket.socket) -> None:
        flowing = self._flowing
        with socket.create_connection(self._target) as upstream:
            upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = threading.Thread(target=_pump, args=[upstream, connection, flowing, self.down], daemon=True)
            back.start()
            _pump(connection, upstream, flowing, self.up)
            back.join()


def _pump(source: socket.socket, sink: socket.socket, flowing: threading.Event, line: Line) -> None:
    with contextlib.suppress(OSError):
        while chunk := source.recv(1 << 12 if line.mbit else 1 << 16):
            flowing.wait()
            # What a sender gave up is still in our buffer, but would not cross a real line.
            if line.mbit and source.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                break
            line.carry(len(chunk))
            if not (line.loses and line.loses in chunk):
                sink.sendall(chunk)
    for end in (source, sink):
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
