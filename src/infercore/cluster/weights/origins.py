"""Where a node gets parts of a checkpoint's files: the Hub, or the head node."""

import asyncio
import hashlib
import logging
import urllib.request
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any, Protocol

import huggingface_hub
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from infercore.cluster import tasks
from infercore.cluster.errors import LinkError, NodeError, plain
from infercore.cluster.net.transport import messages
from infercore.cluster.wire import node_pb2 as pb

logger = logging.getLogger(__name__)

PIECE_BYTES = 2 * 2**20
"""The most that a node asks of the head node at once."""

_HUB_PATIENCE_S = 10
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
    """Asks for ranges of one commit's files. After the Hub has failed once, everything comes from `fallback`."""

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
                return await tasks.detached(self._download, file, start, length)
            except (OSError, HTTPException, ValueError) as error:
                logger.info("The Hub did not send the weights (%s), so %s will.", plain(str(error)), self.fallback.name)
                self._has_failed = True
        return await self.fallback.read(file, start, length)

    def _download(self, file: str, start: int, length: int) -> bytes:
        # huggingface_hub downloads only whole files, and would read all of one that a mirror sent in place of a range.
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            raise OSError("HF_HUB_OFFLINE is set")
        span = f"{start}-{start + length - 1}"
        url = huggingface_hub.hf_hub_url(self.repository, file, revision=self.revision)
        request = urllib.request.Request(url, headers={"Range": f"bytes={span}"})
        for name, value in build_hf_headers().items():
            request.add_unredirected_header(name, value)  # the user's token is not for the host that stores the file
        with urllib.request.urlopen(request, timeout=_HUB_PATIENCE_S) as response:
            is_range = response.headers.get("Content-Range", "").startswith(f"bytes {span}/")
            data: bytes = response.read(length) if is_range else b""
        if len(data) != length:
            raise OSError("it did not answer with the range that was asked for")
        return data
