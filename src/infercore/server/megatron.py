"""Megatron's `PUT /api`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field, SkipValidation

from infercore.contract import RequestError, SamplingParams, checks, structures
from infercore.contract.params import MAX_CHOICES, amended
from infercore.frontend.offload import paced
from infercore.frontend.pieces import token_texts
from infercore.server.bodies import Body, Count
from infercore.server.encoding import EncodedList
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

    def translate(self) -> list[SamplingParams]:
        scores = 0 if self.logprobs else None
        shared = self.params(
            {"max_tokens": 64, "temperature": 1.0},
            max_tokens=self.tokens_to_generate,
            seed=self.random_seed,
            add_bos=self.add_BOS or None,
            logprobs=scores,
            prompt_logprobs=scores,
        )
        if self.neighbours is None:
            return [shared] * len(self.prompts)
        if shared.documents or len(checks.listed("neighbours", self.neighbours, MAX_CHOICES)) != len(self.prompts):
            raise RequestError(
                "neighbours takes a list of passages for each prompt, in place of documents.", "neighbours"
            )
        passages = (checks.listed("neighbours", own, 2**31) for own in self.neighbours)
        return [amended(shared, documents=structures.documents("documents", own)) for own in passages]


async def _generate(service: Service, body: MegatronRequest) -> Reply:
    service.name(body.model)
    params = await service.lane.run(MegatronRequest.translate, body)
    tokenizer, generation = service.llm.tokenizer, await service.llm.submit(body.prompts, params)

    async def whole() -> object:
        results = await generation.results()
        texts = (prompt + result.text async for prompt, result in paced(zip(body.prompts, results, strict=True)))
        segments = (await token_texts(tokenizer, each.prompt_tokens + each.tokens) async for each in paced(results))
        reply: dict[str, Any] = {
            "text": await EncodedList.of(texts),
            "segments": await EncodedList.of(segments),
            "logprobs": None,
        }
        if body.logprobs:
            scored = (result.prompt_logprobs + result.logprobs async for result in paced(results))
            reply["logprobs"] = await EncodedList.of([finite(each.logprob) for each in own] async for own in scored)
        has_documents = any(own.documents for own in params)
        return reply | ({"documents_used": generation.documents_used} if has_documents else {})

    return Reply(generation, whole)


_REPLY = {"text": [str], "segments": [[str]], "logprobs": ([[float]], None), "documents_used?": [int]}

OPERATIONS = [Operation("PUT", "/api", "Megatron's generation and scoring", _generate, _REPLY, MegatronRequest)]
