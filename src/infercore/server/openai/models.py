"""`GET /v1/models`. OpenAI's and Anthropic's clients ask at the same path, so a reply has the fields of both."""

import time
from typing import Any

from starlette.requests import Request

from infercore.llm.pool import Member
from infercore.server.routes import Operation, Service


def _card(service: Service, name: str, member: Member) -> dict[str, Any]:
    card = member.known_card()
    return {
        "id": name,
        "object": "model",
        "created": service.created,
        "owned_by": "infercore",
        "type": "model",
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(service.created)),
        "display_name": name,
        "lifecycle": "active",
        **dict.fromkeys(_LIMITS, card.context_length),
        "task": card.task,
        "loaded": member.is_loaded,
    }


async def _one(service: Service, request: Request) -> dict[str, Any]:
    member = await service.member(name := request.path_params["name"])
    return _card(service, name or member.name, member)


async def _list(service: Service, _: Request) -> dict[str, Any]:
    cards = [_card(service, *each) for each in await service.offered()]
    names = [card["id"] for card in cards] or [None]
    return {"object": "list", "data": cards, "has_more": False, "first_id": names[0], "last_id": names[-1]}


_LIMITS = ("max_model_len", "max_input_tokens", "max_tokens")
_CARD = {
    **dict.fromkeys(("id", "owned_by", "created_at", "display_name"), str),
    **dict.fromkeys(("created", *_LIMITS), int),
    "object": "model",
    "type": "model",
    "lifecycle": "active",
    "task": ("generate", "embed", "rerank"),
    "loaded": bool,
}
_LIST = {"object": "list", "data": [_CARD], "has_more": False, "first_id": (str, None), "last_id": (str, None)}

OPERATIONS = [
    Operation("GET", "/v1/models", "Each model, under each of its names", _list, _LIST),
    Operation("GET", "/v1/models/{name:path}", "One model, by its name", _one, _CARD),
]
