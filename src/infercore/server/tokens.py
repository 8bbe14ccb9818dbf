"""`/tokenize` and `/detokenize`, in the form that vLLM's clients expect."""

from typing import Any

from pydantic import SkipValidation

from infercore.contract import RequestError
from infercore.contract.params import CONTROLS, PROMPT_CONTROLS
from infercore.server.bodies import Body
from infercore.server.openai.chat import Messages
from infercore.server.routes import Operation, Service


class TokenizeRequest(Body):
    lacking = tuple(name for name in CONTROLS if name not in PROMPT_CONTROLS)

    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool = True


class DetokenizeRequest(Body):
    lacking = CONTROLS

    tokens: SkipValidation[list[int]]


async def _tokenize(service: Service, body: TokenizeRequest) -> dict[str, Any]:
    service.name(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Give either prompt or messages.", "prompt")
    prompt = body.prompt if body.prompt is not None else [dict(message) for message in body.messages or ()]
    tokens = await service.llm.tokenize(prompt, body.params(add_bos=None if body.add_special_tokens else False))
    return {"tokens": tokens, "count": len(tokens), "max_model_len": service.llm.context_length}


async def _detokenize(service: Service, body: DetokenizeRequest) -> dict[str, Any]:
    service.name(body.model)
    return {"prompt": await service.llm.detokenize(body.tokens)}


_TOKENS = {"tokens": [int], "count": int, "max_model_len": int}

OPERATIONS = [
    Operation("POST", "/tokenize", "The token ids of a prompt or a chat", _tokenize, _TOKENS, TokenizeRequest),
    Operation("POST", "/detokenize", "The text of token ids", _detokenize, {"prompt": str}, DetokenizeRequest),
]
