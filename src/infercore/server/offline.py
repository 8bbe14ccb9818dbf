"""The OpenAI dialect without HTTP, for a batch file: the same fields, limits and numbers."""

from collections.abc import Mapping
from typing import Any

from infercore.contract import RequestError, SamplingParams
from infercore.frontend.prompts import Prompt
from infercore.server.bodies import parse
from infercore.server.json_body import MAX_BODY_BYTES as MAX_BODY_BYTES
from infercore.server.json_body import parse_json as parse_json
from infercore.server.openai.chat import ChatRequest
from infercore.server.openai.completions import CompletionRequest
from infercore.server.replies import finite as finite


def read_request(body: dict[str, Any], defaults: Mapping[str, Any]) -> tuple[Prompt, SamplingParams]:
    """Take one line's chat or completion. `defaults` are controls for those that it does not set."""
    if "messages" in body:
        return parse(ChatRequest, body).translate(defaults)
    if "prompt" not in body:
        raise RequestError("The line needs a prompt or messages.", "prompt")
    (prompt, *others), params = parse(CompletionRequest, body).translate(defaults)
    if others:
        raise RequestError("A line takes one prompt.", "prompt")
    return prompt, params
