"""`POST /v1/rerank`, in the form that Cohere's and Jina's clients expect."""

import uuid
from typing import Any

from pydantic import SkipValidation

from infercore.frontend.offload import paced
from infercore.frontend.pooling import ranked
from infercore.server.bodies import Count, Wanted
from infercore.server.encoding import EncodedList
from infercore.server.pooled import PooledRequest, pooled
from infercore.server.routes import Operation, Service


class RerankRequest(PooledRequest):
    without_effect = ("user",)

    query: str
    documents: list[SkipValidation[str | dict[str, str]]]
    top_n: Count | None = None
    return_documents: bool = False
    max_tokens_per_doc: int | None = None
    truncate: bool | None = None

    def wanted_model(self) -> Wanted:
        return Wanted("rerank")


async def _rerank(service: Service, body: RerankRequest) -> dict[str, Any]:
    model, most = service.name(body.model), body.max_tokens_per_doc
    texts: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in body.documents]
    truncate = most is not None if body.truncate is None else body.truncate
    result = await pooled(service, "documents", texts, query=body.query, truncate=truncate, max_tokens=most)
    results = (
        {"index": each.index, "relevance_score": each.score}
        | ({"document": {"text": each.document}} if body.return_documents else {})
        async for each in paced(ranked(result, texts)[: body.top_n or None])
    )
    usage = dict.fromkeys(_USAGE, result.prompt_tokens)
    return {
        "id": f"rerank-{uuid.uuid4().hex}",
        "model": model,
        "results": await EncodedList.of(results),
        "usage": usage,
    }


_USAGE = {"prompt_tokens": int, "total_tokens": int}
_RESULT = {"index": int, "relevance_score": float, "document?": {"text": str}}
_REPLY = {"id": str, "model": str, "results": [_RESULT], "usage": _USAGE}

OPERATIONS = [
    Operation("POST", f"/{version}/rerank", "Documents in order of relevance", _rerank, _REPLY, RerankRequest)
    for version in ("v1", "v2")
]
