"""FauxPilot's routes, which Copilot's editor plugins can be pointed at."""

import time
from typing import Any

from starlette.requests import Request

from infercore.frontend.infill import find_infill
from infercore.server.openai.completions import REPLY, CompletionRequest, complete
from infercore.server.replies import Reply
from infercore.server.routes import Operation, Service, presented_keys

_REFRESH_S = 900


class EditorRequest(CompletionRequest):
    without_effect = (*CompletionRequest.without_effect, "model", "extra", "nwo", "code_annotations")


async def _complete(service: Service, body: EditorRequest) -> Reply:
    # An editor always sends the text after the cursor, and a completion without it is better than none.
    if body.model_extra and "suffix" in body.model_extra and await find_infill(service.llm.tokenizer) is None:
        del body.model_extra["suffix"]
    return await complete(service, body)


async def _token(_: Service, request: Request) -> dict[str, Any]:
    """The editor sends the token back as its key, so it is the one that got the editor here."""
    token = next(iter(presented_keys(request)), "") or "1"
    return {"token": token, "expires_at": int(time.time()) + 4 * _REFRESH_S, "refresh_in": _REFRESH_S}


_TOKEN = {"token": str, "expires_at": int, "refresh_in": int}

OPERATIONS = [
    *(
        Operation("POST", f"/v1/engines/{name}/completions", "A completion of code", _complete, REPLY, EditorRequest)
        for name in ("codegen", "copilot-codex")
    ),
    Operation("GET", "/copilot_internal/v2/token", "The token that an editor asks for first", _token, _TOKEN),
]
