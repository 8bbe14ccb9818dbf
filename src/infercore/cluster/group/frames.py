"""Messages on a socket that never blocks."""

import socket
import ssl
import struct
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum

from infercore.cluster.net.transport import MAX_MESSAGE_BYTES

_HEADER = struct.Struct("<BQI")  # the kind, the step's number, and the bytes that follow
_NOT_YET = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Kind(IntEnum):
    STEP = 1
    PART = 2
    FAILURE = 3


@dataclass(slots=True)
class Frame:
    kind: int
    step: int
    data: bytearray


def framed(kind: Kind, step: int, data: bytes | memoryview) -> memoryview:
    """One piece, so that a small frame is one TLS record and one packet."""
    return memoryview(_HEADER.pack(kind, step, len(data)) + data)


class FramedSocket:
    """Its methods do what they can at once, and raise an OSError if the link is lost.

    Attributes:
        outbox: The frames that are still to be sent.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.descriptor, self._socket = connection.fileno(), connection
        self.outbox: deque[memoryview] = deque()
        self._header = memoryview(bytearray(_HEADER.size))
        self._unfilled = self._header
        self._frame: Frame | None = None

    def flush(self) -> bool:
        """Return whether all has been sent."""
        outbox = self.outbox
        try:
            while outbox:
                if (sent := self._socket.send(outbox[0])) < len(outbox[0]):
                    outbox[0] = outbox[0][sent:]
                else:
                    outbox.popleft()
        except _NOT_YET:
            return False
        return True

    def peek(self) -> Frame | None:
        """Return the next frame, if all of it is here."""
        try:
            while self._unfilled or self._frame is None:
                if not self._unfilled:
                    kind, step, size = _HEADER.unpack(self._header)
                    if size > MAX_MESSAGE_BYTES:
                        raise ConnectionError("A frame is too large.")
                    self._frame = Frame(kind, step, bytearray(size))
                    self._unfilled = memoryview(self._frame.data)
                elif count := self._socket.recv_into(self._unfilled):
                    self._unfilled = self._unfilled[count:]
                else:
                    raise ConnectionError("The connection closed.")
        except _NOT_YET:
            return None
        return self._frame

    def pop(self) -> None:
        """Go on from the frame that `peek` returned."""
        self._frame, self._unfilled = None, self._header

    def shut_down(self) -> None:
        """Wake whoever waits for it, at both ends. It goes beneath TLS, whose state another thread may be using."""
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
