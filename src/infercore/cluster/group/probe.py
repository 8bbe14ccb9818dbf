"""Times a group's link with exchanges like those of a step."""

import socket
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from infercore.cluster.errors import LinkError
from infercore.cluster.group.mesh import Mesh
from infercore.cluster.group.sockets import PATIENCE_S, TICKET_BYTES, dial
from infercore.cluster.net.addresses import Address
from infercore.cluster.net.trust import Trust
from infercore.contract import InfercoreError
from infercore.partitioning import Link

TICKET = bytes(TICKET_BYTES)

_SMALL, _LARGE = (64, 32), (256 * 1024, 4)  # the bytes of an exchange, and how many pairs to time
_ONE_AT_A_TIME = threading.Lock()


def measure(address: Address, trust: Trust | None) -> Link:
    """It blocks. The latency is the time of an exchange, in which both ends send at once."""
    connection = dial(address, trust, TICKET)
    try:
        with _ONE_AT_A_TIME, _paired(connection, 0) as mesh:
            small, large = _timed(mesh, *_SMALL), _timed(mesh, *_LARGE)
    except InfercoreError:
        raise LinkError(f"Its port for groups, {address}, does not answer. See --group-port.") from None
    return Link(small, _LARGE[0] / max(large - small, large / 10))


def answer(connection: socket.socket) -> None:
    with suppress(InfercoreError), _paired(connection, 1) as mesh:
        _timed(mesh, *_SMALL)
        _timed(mesh, *_LARGE)


@contextmanager
def _paired(connection: socket.socket, rank: int) -> Iterator[Mesh]:
    with closing(Mesh(rank, (1, 1), ("", ""), {1 - rank: connection})) as mesh:
        deadline = threading.Timer(PATIENCE_S, mesh.close)
        deadline.daemon = True
        deadline.start()
        mesh.on_break(deadline.cancel)
        yield mesh


def _timed(mesh: Mesh, size: int, rounds: int) -> float:
    """Exchanges are timed in pairs. When one end is ahead, every other one finds its part already there."""
    parts, seconds = [memoryview(bytearray(size)) for _ in range(2)], []
    for _ in range(rounds):
        started = time.perf_counter()
        mesh.all_gather(parts)
        mesh.all_gather(parts)
        seconds.append((time.perf_counter() - started) / 2)
    return statistics.median(seconds)
