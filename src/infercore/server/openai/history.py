"""What `previous_response_id` and `item_reference` refer to. It is stored as JSON, whose size is known."""

import json
from dataclasses import dataclass
from typing import Any

from infercore.contract import RequestError
from infercore.server.errors import HttpError
from infercore.server.json_body import MAX_BODY_BYTES
from infercore.server.media import without_media
from infercore.server.store import Shelf, Store


@dataclass(frozen=True)
class Recalled:
    """The stored parts of one request's input. Looking them up is quick, and decoding them is for a lane."""

    earlier: bytes
    given: list[Any]

    @classmethod
    def look_up(cls, store: Store, previous: str | None, items: list[Any]) -> "Recalled":
        earlier = (
            _found(store.conversations, previous, "previous_response_id", "previous_response") if previous else b""
        )
        given = [_resolved(store, item) for item in items]
        if (size := len(earlier) + sum(len(each) for each in given if isinstance(each, bytes))) > MAX_BODY_BYTES:
            message = f"The input refers to {size} stored bytes, and the limit is {MAX_BODY_BYTES}."
            raise HttpError(413, message, "input", "body_too_large")
        return cls(earlier, given)

    def items(self) -> list[tuple[str, Any]]:
        """Return every item, with the field to blame for a fault in it."""
        given = (json.loads(each) if isinstance(each, bytes) else each for each in self.given)
        earlier = [("previous_response_id", item) for item in json.loads(b"[%b]" % self.earlier)]
        return earlier + [(f"input[{index}]", item) for index, item in enumerate(given)]


def packed(items: list[Any]) -> bytes:
    """Return items as JSON, with commas between them."""
    texts = (json.dumps(item, ensure_ascii=False, separators=(",", ":")) for item in items)
    return bytes(without_media(",".join(texts).encode(errors="backslashreplace"), MAX_BODY_BYTES))


def remember(store: Store, key: str, asked: bytes, output: list[dict[str, Any]]) -> None:
    """`asked` is the packed input. A conversation goes on without its broken calls, which nobody will answer."""
    sound = []
    for item in output:
        store.items.put(item["id"], encoded := packed([item]))
        if "call_id" not in item or item["status"] == "completed":
            sound.append(encoded)
    store.conversations.put(key, b",".join(filter(None, (asked, *sound))))


def _resolved(store: Store, item: object) -> object:
    """A reference may leave out its type."""
    match item:
        case {"id": str(key), **rest} if rest.get("type") == "item_reference" or not any(rest.values()):
            return _found(store.items, key, "input", "item")
    return item


def _found(shelf: Shelf, key: str, field: str, kind: str) -> bytes:
    if (value := shelf.get(key)) is None:
        raise RequestError(
            f"{key[:80]!r} was not found. Responses are stored in memory, until newer ones need the room or the server "
            "stops. Send the whole conversation as input, with store set to false.",
            field,
            f"{kind}_not_found",
        )
    return value
