"""What the routes that embed and rerank share."""

import base64
from collections.abc import AsyncIterator
from typing import Any

from infercore.contract import Array, RequestError
from infercore.contract.params import CONTROLS
from infercore.frontend.offload import paced
from infercore.frontend.pooling import Pooled
from infercore.llm.asynchronous import loaded_model
from infercore.server.bodies import Body, Wanted
from infercore.server.routes import Service

MAX_INPUTS = 4096

_BYTES_A_NUMBER = 40  # a few float32 copies, and its text


class PooledRequest(Body):
    lacking = CONTROLS

    def wanted_model(self) -> Wanted | None:
        return Wanted("embed")


def inputs_of(given: object) -> list[Any]:
    """Take one text, one list of token ids, or a list of either."""
    return given if isinstance(given, list) and not (given and type(given[0]) is int) else [given]


async def pooled(service: Service, field: str, inputs: list[Any], **options: Any) -> Pooled:
    """`options` are those of `AsyncLLM.pool`."""
    if len(inputs) > MAX_INPUTS:
        raise RequestError(
            f"{field} has {len(inputs)} items, and the limit is {MAX_INPUTS}. Send several requests.", field
        )
    if (model := loaded_model(service.llm)) and model.pooling:
        service.hold(len(inputs) * model.pooling.width * _BYTES_A_NUMBER)
    return await service.llm.pool(inputs, **options)


async def written(vectors: Array, *, as_base64: bool = False) -> AsyncIterator[tuple[int, object]]:
    """Yield each row with its index. Base64 is of little-endian float32."""
    async for index, row in paced(enumerate(vectors)):
        yield index, base64.b64encode(row.astype("<f4").tobytes()).decode() if as_base64 else row.tolist()
