"""`POST /v1/embeddings`."""

from typing import Any, Literal

from pydantic import SkipValidation

from infercore.contract import RequestError
from infercore.server.encoding import EncodedList
from infercore.server.pooled import PooledRequest, inputs_of, pooled, written
from infercore.server.routes import Operation, Service


class EmbeddingRequest(PooledRequest):
    without_effect = ("user",)

    input: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None
    prompt_name: str | None = None
    truncate: bool = False


async def _embed(service: Service, body: EmbeddingRequest) -> dict[str, Any]:
    model = service.name(body.model)
    if not (inputs := inputs_of(body.input)):
        raise RequestError("input is empty.", "input")
    options = {name: getattr(body, name) for name in ("dimensions", "normalize", "prompt_name", "truncate")}
    result = await pooled(service, "input", inputs, **options)
    rows = written(result.vectors, as_base64=body.encoding_format == "base64")
    data = await EncodedList.of({"object": "embedding", "index": index, "embedding": row} async for index, row in rows)
    return {"object": "list", "data": data, "model": model, "usage": dict.fromkeys(_USAGE, result.prompt_tokens)}


_USAGE = {"prompt_tokens": int, "total_tokens": int}
_EMBEDDING = {"object": "embedding", "index": int, "embedding": ([float], str)}
_REPLY = {"object": "list", "data": [_EMBEDDING], "model": str, "usage": _USAGE}

OPERATIONS = [Operation("POST", "/v1/embeddings", "A vector for each input", _embed, _REPLY, EmbeddingRequest)]
