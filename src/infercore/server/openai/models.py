"""`GET /v1/models`."""

from typing import Any

from starlette.requests import Request

from infercore.server.routes import Operation, Service


async def _card(service: Service, request: Request) -> dict[str, Any]:
    return {
        "id": service.name(request.path_params.get("name")),
        "object": "model",
        "created": service.created,
        "owned_by": "infercore",
        "max_model_len": service.llm.context_length,
    }


async def _list(service: Service, request: Request) -> dict[str, Any]:
    return {"object": "list", "data": [await _card(service, request)]}


_CARD = {"id": str, "object": "model", "created": int, "owned_by": str, "max_model_len": int}

OPERATIONS = [
    Operation("GET", "/v1/models", "The served model", _list, {"object": "list", "data": [_CARD]}),
    Operation("GET", "/v1/models/{name:path}", "The served model, by its name", _card, _CARD),
]
