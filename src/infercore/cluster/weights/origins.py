"""Where a node gets parts of a checkpoint's files: the Hub, or the head node."""

import asyncio
import hashlib
import logging
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from infercore.cluster import tasks
from infercore.cluster.errors import LinkError, NodeError, plain
from infercore.cluster.net.transport import messages
from infercore.cluster.wire import node_pb2 as pb
from infercore.contract import ModelError
from infercore.models.downloads import ask, read_range

logger = logging.getLogger(__name__)

PIECE_BYTES = 2 * 2**20
"""The most that a node asks of the head node at once."""

_TRIES = 3


class Origin(Protocol):
    @property
    def name(self) -> str: ...

    async def read(self, file: str, start: int, length: int) -> bytes:
        """Return exactly these bytes."""


class HeadOrigin:
    """Each piece comes with the SHA-256 of what the head node read, and is asked for again if it does not match."""

    name = "the head"

    def __init__(self) -> None:
        self._wanted: asyncio.Queue[tuple[pb.Range, asyncio.Future[pb.Piece]]] = asyncio.Queue()

    async def read(self, file: str, start: int, length: int) -> bytes:
        end = start + length
        return b"".join(
            [await self._piece(file, at, min(PIECE_BYTES, end - at)) for at in range(start, end, PIECE_BYTES)]
        )

    async def serve(self, stream: Any) -> None:
        """Put the questions to the head node for as long as its stream is open."""
        pieces = messages(stream)
        while True:
            wanted, answer = await self._wanted.get()
            await stream.write(wanted)
            if (piece := await anext(pieces, None)) is None:
                raise LinkError("The head stopped sending weights.")
            if not answer.done():
                answer.set_result(piece)

    async def _piece(self, file: str, start: int, length: int) -> bytes:
        for _ in range(_TRIES):
            answer: asyncio.Future[pb.Piece] = asyncio.get_running_loop().create_future()
            self._wanted.put_nowait((pb.Range(file=file, start=start, length=length), answer))
            if (piece := await answer).error:
                raise NodeError(f"The head cannot send {file}: {plain(piece.error)}")
            if len(data := piece.data) == length and hashlib.sha256(data).digest() == piece.sha256:
                return data
        raise NodeError(f"Part of {file} came from the head with a wrong checksum, {_TRIES} times.")


@dataclass
class HubOrigin:
    """Asks for ranges of one commit's files. Once a request has failed for good, everything comes from `fallback`."""

    repository: str
    revision: str
    fallback: Origin
    _has_failed: bool = False

    @property
    def name(self) -> str:
        return self.fallback.name if self._has_failed else "the Hub"

    async def read(self, file: str, start: int, length: int) -> bytes:
        if not self._has_failed:
            try:
                request = partial(read_range, self.repository, self.revision, file, start, length)
                return await tasks.detached(ask, "The Hub did not send the weights", request)
            except ModelError as error:
                logger.info("%s They will come from %s.", plain(str(error)), self.fallback.name)
                self._has_failed = True
        return await self.fallback.read(file, start, length)
