"""Megatron's `PUT /api`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field, SkipValidation

from infercore.contract import RequestError, SamplingParams, checks, structures
from infercore.contract.params import MAX_BEAMS, MAX_CHOICES, amended
from infercore.frontend import Choice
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
        "prevent_newline_after_colon": [False],
        "random_seed": [-1],
    }

    prompts: Annotated[list[str], Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True)]
    tokens_to_generate: Count | None = None
    logprobs: bool = False
    add_BOS: bool = False  # noqa: N815
    random_seed: Annotated[int, Field(ge=-1, lt=2**64)] | None = None
    stop_token: Count | None = None
    neighbours: SkipValidation[list[list[str | list[int]]] | None] = None

    @property
    def beams(self) -> int:
        return int(checks.number("beam_width", (self.model_extra or {}).get("beam_width", 1), int, 1, MAX_BEAMS))

    def translate(self) -> list[SamplingParams]:
        scores, width = 0 if self.logprobs else None, self.beams
        if width > 1 and len(self.prompts) > 1:
            raise RequestError("With a beam_width, prompts takes one prompt.", "prompts")
        shared = self.params(
            {"max_tokens": 64, "temperature": 1.0},
            max_tokens=self.tokens_to_generate,
            seed=self.random_seed,
            add_bos=self.add_BOS or None,
            n=width if width > 1 else None,
            stop_token_ids=None if self.stop_token is None else [self.stop_token],
            logprobs=0 if width > 1 else scores,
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
        results, prompts = await generation.results(), body.prompts
        if body.beams > 1:  # each beam is reported as a prompt's answer would be
            results, prompts = (
                [replace(results[0], choices=(each,)) for each in results[0].choices],
                prompts * body.beams,
            )
        texts = (prompt + result.text async for prompt, result in paced(zip(prompts, results, strict=True)))
        segments = (await token_texts(tokenizer, each.prompt_tokens + each.tokens) async for each in paced(results))
        reply: dict[str, Any] = {
            "text": await EncodedList.of(texts),
            "segments": await EncodedList.of(segments),
            "logprobs": None,
        }
        if body.logprobs:
            scored = (result.prompt_logprobs + result.logprobs async for result in paced(results))
            reply["logprobs"] = await EncodedList.of([finite(each.logprob) for each in own] async for own in scored)
        if body.beams > 1:
            reply["scores"] = [_score(each.choices[0], params[0].length_penalty) for each in results]
        has_documents = any(own.documents for own in params)
        return reply | ({"documents_used": generation.documents_used} if has_documents else {})

    return Reply(generation, whole)


def _score(beam: Choice, length_penalty: float) -> float:
    logprobs = [each.logprob for each in (*beam.logprobs, beam.end_logprob) if each]
    return sum(logprobs) / math.pow(max(len(logprobs), 1), length_penalty)


_REPLY = {
    "text": [str],
    "scores?": [float],
    "segments": [[str]],
    "logprobs": ([[float]], None),
    "documents_used?": [int],
}

OPERATIONS = [Operation("PUT", "/api", "Megatron's generation and scoring", _generate, _REPLY, MegatronRequest)]
