"""A TCP relay on loopback, for the faults that lie between the worker and a real server."""

import contextlib
import socket
import struct
import threading

from .process import free_port


def reset(connection: socket.socket) -> None:
    """Ends a connection abruptly, and wakes whoever reads it."""
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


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
    def __init__(self, target_port: int) -> None:
        self._target = ("127.0.0.1", target_port)
        self._flowing = threading.Event()
        self._flowing.set()
        super().__init__()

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
            back = threading.Thread(target=_pump, args=[upstream, connection, flowing], daemon=True)
            back.start()
            _pump(connection, upstream, flowing)
            back.join()


def _pump(source: socket.socket, sink: socket.socket, flowing: threading.Event) -> None:
    with contextlib.suppress(OSError):
        while chunk := source.recv(1 << 16):
            flowing.wait()
            sink.sendall(chunk)
    for end in (source, sink):
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
