"""Passes TCP on to the same ports of another host, and holds everything up on the way, in each direction.

python -m benchmarks.cluster.relay MILLISECONDS HOST TARGET PORT...
"""

import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any

_Pieces = SimpleQueue[tuple[float, bytes]]


def main() -> None:
    milliseconds, host, target, *ports = sys.argv[1:]
    for port in map(int, ports):
        _start(_serve, socket.create_server((host, port)), (target, port), float(milliseconds) / 1000)


def _serve(listener: socket.socket, address: tuple[str, int], delay: float) -> None:
    while True:
        near, _ = listener.accept()
        far = _connected(address)
        for source, target in ((near, far), (far, near)):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _start(_read, source, pieces := _Pieces(), delay)
            _start(_write, target, pieces)


def _connected(address: tuple[str, int]) -> socket.socket:
    """The caller has been let in, and will not try again, so this waits for the target to listen."""
    while True:
        with suppress(ConnectionRefusedError):
            return socket.create_connection(address)
        time.sleep(0.05)


def _read(source: socket.socket, pieces: _Pieces, delay: float) -> None:
    with suppress(OSError):
        while data := source.recv(2**16):
            pieces.put((time.perf_counter() + delay, data))
    pieces.put((0, b""))


def _write(target: socket.socket, pieces: _Pieces) -> None:
    with suppress(OSError):
        while (piece := pieces.get())[1]:
            time.sleep(max(piece[0] - time.perf_counter(), 0))
            target.sendall(piece[1])
        target.shutdown(socket.SHUT_WR)


def _start(function: Callable[..., None], *arguments: Any) -> None:
    Thread(target=function, args=arguments).start()


if __name__ == "__main__":
    main()
