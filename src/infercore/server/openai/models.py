"""`GET /v1/models`. OpenAI's and Anthropic's clients ask at the same path, so a reply has the fields of both."""

import time
from typing import Any

from starlette.requests import Request

from infercore.server.routes import Operation, Service, is_pattern


def _card(service: Service, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": service.created,
        "owned_by": "infercore",
        "type": "model",
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(service.created)),
        "display_name": name,
        "lifecycle": "active",
        **dict.fromkeys(_LIMITS, service.llm.context_length),
    }


async def _one(service: Service, request: Request) -> dict[str, Any]:
    return _card(service, service.name(request.path_params["name"]))


async def _list(service: Service, _: Request) -> dict[str, Any]:
    names = [service.name(), *(name for name in service.names[1:] if not is_pattern(name))]
    cards = [_card(service, name) for name in names]
    return {"object": "list", "data": cards, "has_more": False, "first_id": names[0], "last_id": names[-1]}


_LIMITS = ("max_model_len", "max_input_tokens", "max_tokens")
_CARD = {
    **dict.fromkeys(("id", "owned_by", "created_at", "display_name"), str),
    **dict.fromkeys(("created", *_LIMITS), int),
    "object": "model",
    "type": "model",
    "lifecycle": "active",
}
_LIST = {"object": "list", "data": [_CARD], "has_more": False, "first_id": str, "last_id": str}

OPERATIONS = [
    Operation("GET", "/v1/models", "The served model, under each of its names", _list, _LIST),
    Operation("GET", "/v1/models/{name:path}", "The served model, by its name", _one, _CARD),
]
