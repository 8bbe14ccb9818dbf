"""`/tokenize` and `/detokenize`, in the form that vLLM's clients expect."""

from typing import Any

from pydantic import SkipValidation

from infercore.contract import RequestError, SamplingParams
from infercore.contract.params import CONTROLS, PROMPT_CONTROLS
from infercore.frontend.prompts import Prompt
from infercore.server.bodies import Body
from infercore.server.encoding import EncodedList
from infercore.server.openai.chat import Messages
from infercore.server.routes import Operation, Service

MAX_TOKENS = 2**18


class TokenizeRequest(Body):
    lacking = tuple(name for name in CONTROLS if name not in PROMPT_CONTROLS)

    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool = True

    def translate(self) -> tuple[Prompt, SamplingParams]:
        if (self.prompt is None) == (self.messages is None):
            raise RequestError("Give either prompt or messages.", "prompt")
        prompt = self.prompt if self.prompt is not None else [dict(message) for message in self.messages or ()]
        return prompt, self.params(add_bos=None if self.add_special_tokens else False)


class DetokenizeRequest(Body):
    lacking = CONTROLS

    tokens: SkipValidation[list[int]]


async def _tokenize(service: Service, body: TokenizeRequest) -> dict[str, Any]:
    service.name(body.model)
    prompt, params = await service.lane.run(TokenizeRequest.translate, body)
    tokens = await service.llm.tokenize(prompt, params, limit=MAX_TOKENS)
    return {
        "tokens": await EncodedList.of_scalars(tokens),
        "count": len(tokens),
        "max_model_len": service.llm.context_length,
    }


async def _detokenize(service: Service, body: DetokenizeRequest) -> dict[str, Any]:
    service.name(body.model)
    return {"prompt": await service.llm.detokenize(body.tokens)}


_TOKENS = {"tokens": [int], "count": int, "max_model_len": int}

OPERATIONS = [
    Operation("POST", "/tokenize", "The token ids of a prompt or a chat", _tokenize, _TOKENS, TokenizeRequest),
    Operation("POST", "/detokenize", "The text of token ids", _detokenize, {"prompt": str}, DetokenizeRequest),
]
