"""JSON for replies that may be too large to encode in one call without holding the event loop."""

import json
import uuid
from collections.abc import AsyncIterable, Sequence

from starlette.types import Send

from infercore.frontend.offload import paced

_HOLE = uuid.uuid4().hex
_ITEMS_AT_ONCE = 2048
_SHORT_PIECE, _BYTES_AT_ONCE = 2**13, 2**18


class EncodedList:
    """A list that is encoded as it grows, and may stand anywhere in a reply. It also takes less memory than objects."""

    def __init__(self) -> None:
        self.pieces: list[str] = []

    @classmethod
    async def of(cls, items: AsyncIterable[object]) -> "EncodedList":
        encoded = cls()
        async for item in items:
            encoded.extend([item])
        return encoded

    @classmethod
    async def of_scalars(cls, items: Sequence[object]) -> "EncodedList":
        encoded = cls()
        async for start in paced(range(0, len(items), _ITEMS_AT_ONCE)):
            encoded.extend(items[start : start + _ITEMS_AT_ONCE])
        return encoded

    def extend(self, items: Sequence[object]) -> None:
        if items:
            pieces = encode(items)
            pieces[-1] = pieces[-1][:-1]
            pieces[0] = "," * bool(self.pieces) + pieces[0][1:]
            for piece in pieces:
                if self.pieces and len(self.pieces[-1]) + len(piece) < _SHORT_PIECE:
                    self.pieces[-1] += piece
                else:
                    self.pieces.append(piece)


def encode(value: object) -> list[str]:
    """Return JSON in pieces. Its ASCII escapes can carry any string, even a lone surrogate."""
    lists: list[EncodedList] = []

    def set_aside(other: object) -> str:
        if not isinstance(other, EncodedList):
            raise TypeError(f"JSON cannot hold a {type(other).__name__}.")
        lists.append(other)
        return _HOLE

    text = json.dumps(value, separators=(",", ":"), default=set_aside, allow_nan=False)
    first, *rest = text.split(f'"{_HOLE}"') if lists else [text]
    pieces = [first]
    for own, after in zip(lists, rest, strict=True):
        pieces += ["[", *own.pieces, "]", after]
    return pieces


async def send_json(value: object, send: Send) -> None:
    """Send a 200. A large one returns only once the client has read nearly all of it."""
    pieces = encode(value)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, pieces)))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    body = bytearray()
    async for piece in paced(pieces):
        body += piece.encode()
        if len(body) > _BYTES_AT_ONCE:
            await send({"type": "http.response.body", "body": bytes(body), "more_body": True})
            body.clear()
    await send({"type": "http.response.body", "body": bytes(body)})
