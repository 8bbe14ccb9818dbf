"""`POST /api/embed`, and the older `POST /api/embeddings`."""

import time
from typing import Any

from pydantic import SkipValidation

from infercore.contract.params import CONTROLS
from infercore.server.bodies import Wanted
from infercore.server.encoding import EncodedList
from infercore.server.ollama.wire import ERRORS, OllamaRequest, name_for, nanoseconds
from infercore.server.pooled import inputs_of, pooled, written
from infercore.server.routes import Operation, Service


class _Request(OllamaRequest):
    lacking = CONTROLS

    def wanted_model(self) -> Wanted:
        return Wanted("embed", self.keep_alive_s)


class EmbedRequest(_Request):
    input: SkipValidation[str | list[str]] = ""
    truncate: bool = True
    dimensions: int | None = None


class EmbeddingsRequest(_Request):
    prompt: str = ""


async def _embed(service: Service, body: EmbedRequest) -> dict[str, Any]:
    model, started = name_for(service, body.model), time.perf_counter()
    inputs = [] if body.input == "" else inputs_of(body.input)
    options = {"dimensions": body.dimensions or None, "normalize": True, "truncate": body.truncate}
    result = await pooled(service, "input", inputs, **options)
    return {
        "model": model,
        "embeddings": await EncodedList.of(row async for _, row in written(result.vectors)),
        "total_duration": nanoseconds(service.load_seconds + time.perf_counter() - started),
        "load_duration": nanoseconds(service.load_seconds),
        "prompt_eval_count": result.prompt_tokens,
    }


async def _embed_one(service: Service, body: EmbeddingsRequest) -> dict[str, Any]:
    name_for(service, body.model)
    result = await pooled(service, "prompt", [body.prompt] * bool(body.prompt))
    return {"embedding": result.vectors.ravel().tolist()}


_REPLY = {"model": str, "embeddings": [[float]], "total_duration": int, "load_duration": int, "prompt_eval_count": int}

OPERATIONS = [
    Operation("POST", "/api/embed", "A unit vector for each input", _embed, _REPLY, EmbedRequest, ERRORS),
    Operation("POST", "/api/embeddings", "One vector", _embed_one, {"embedding": [float]}, EmbeddingsRequest, ERRORS),
]
