"""Megatron's `PUT /api`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field, SkipValidation

from infercore.contract import RequestError, checks
from infercore.contract.params import MAX_CHOICES
from infercore.frontend.pieces import token_texts
from infercore.server.bodies import Body, Count
from infercore.server.replies import Reply, finite
from infercore.server.routes import Operation, Service


class MegatronRequest(Body):
    lacking = ("prompt_logprobs", "n", "suffix")
    without_effect = ("no_log",)
    neutral: ClassVar[Mapping[str, list[object]]] = {
        "top_p": [0],
        "top_p_decay": [0],
        "top_p_bound": [0],
        "beam_width": [1],
        "length_penalty": [1],
        "prevent_newline_after_colon": [False],
        "random_seed": [-1],
    }

    prompts: Annotated[list[str], Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True)]
    tokens_to_generate: Count | None = None
    logprobs: bool = False
    add_BOS: bool = False  # noqa: N815
    random_seed: Annotated[int, Field(ge=-1, lt=2**64)] | None = None
    neighbours: SkipValidation[list[list[str | list[int]]] | None] = None


async def _generate(service: Service, body: MegatronRequest) -> Reply:
    service.name(body.model)
    scores = 0 if body.logprobs else None
    shared = body.params(
        {"max_tokens": 64, "temperature": 1.0},
        max_tokens=body.tokens_to_generate,
        seed=body.random_seed,
        add_bos=body.add_BOS or None,
        logprobs=scores,
        prompt_logprobs=scores,
    )
    params = [shared] * len(body.prompts)
    if body.neighbours is not None:
        if shared.documents or len(checks.listed("neighbours", body.neighbours, MAX_CHOICES)) != len(params):
            raise RequestError(
                "neighbours takes a list of passages for each prompt, in place of documents.", "neighbours"
            )
        params = [replace(shared, documents=checks.listed("neighbours", own, 2**31)) for own in body.neighbours]
    tokenizer, generation = service.llm.tokenizer, await service.llm.submit(body.prompts, params)

    async def whole() -> object:
        results = await generation.results()
        reply: dict[str, Any] = {
            "text": [prompt + result.text for prompt, result in zip(body.prompts, results, strict=True)],
            "segments": [await token_texts(tokenizer, each.prompt_tokens + each.tokens) for each in results],
            "logprobs": None,
        }
        if body.logprobs:
            scored = (result.prompt_logprobs + result.logprobs for result in results)
            reply["logprobs"] = [[finite(each.logprob) for each in own] for own in scored]
        has_documents = any(own.documents for own in params)
        return reply | ({"documents_used": generation.documents_used} if has_documents else {})

    return Reply(generation, whole)


_REPLY = {"text": [str], "segments": [[str]], "logprobs": ([[float]], None), "documents_used?": [int]}

OPERATIONS = [Operation("PUT", "/api", "Megatron's generation and scoring", _generate, _REPLY, MegatronRequest)]
