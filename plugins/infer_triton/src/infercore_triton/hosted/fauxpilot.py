"""Writes whole completions for FauxPilot's proxy. The host samples, so every engine honours every tensor."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from infercore import Batch, Capabilities, InferenceEngine, Row, Shard, TokenLogprob
from infercore.contract import Array
from infercore.llm import EngineFactory
from infercore.models import Checkpoint
from infercore.sampling import NumpySampler, Steering
from infercore_triton.hosted.beams import Searcher
from infercore_triton.hosted.orders import Order, Terms, read_orders
from infercore_triton.parameters import read_machine

_SEQUENCE = "completion"  # there is one at a time


@dataclass(frozen=True)
class Completer:
    engine: InferenceEngine
    shard: Shard
    capabilities: Capabilities
    terms: Terms

    @classmethod
    async def load(cls, parameters: Mapping[str, str]) -> "Completer":
        def is_on(name: str) -> bool:
            return parameters.get(name, "").lower() in ("1", "true")

        factory = EngineFactory(
            "/".join(filter(None, (parameters.get("org_name", "Salesforce"), parameters["model_name"]))),
            dtype="float16" if is_on("use_half") else None,
            quantize="int8" if is_on("use_int8") else "none",
            max_sequences=1,
            **{"device": None if is_on("use_auto_device_map") else "cpu"} | read_machine(parameters),
        )
        assert isinstance(factory.model, Checkpoint)
        capabilities = await (engine := factory.create()).load(factory.whole)
        context = min(filter(None, (factory.config.max_context, capabilities.kv_tokens)))
        return cls(engine, factory.whole, capabilities, await Terms.of(factory.model.tokenizer, context))

    async def answer(self, inputs: Mapping[str, Array], is_cancelled: Callable[[], bool]) -> dict[str, Array]:
        """Each row is its own prompt without padding, its answer without the end id, and then that id as padding."""
        orders = read_orders(inputs, self.terms)
        answers = [await self._answers(order, is_cancelled) for order in orders]
        counts = np.array([[len(own) for own in beams] for beams in answers], np.int32)
        lengths = counts + np.array([[len(order.sent)] for order in orders], np.int32)
        ids = np.empty((*counts.shape, lengths.max()), np.int32)
        logprobs = np.zeros((*counts.shape, counts.max()), np.float32)
        for index, (order, beams) in enumerate(zip(orders, answers, strict=True)):
            ids[index] = min(order.end_ids, default=0)
            for rank, own in enumerate(beams):
                ids[index, rank, : lengths[index, rank]] = [*order.sent, *(each.token for each in own)]
                logprobs[index, rank, : len(own)] = [each.logprob for each in own]
        return {
            "output_ids": ids,
            "sequence_length": lengths,
            "output_log_probs": logprobs,
            "cum_log_probs": logprobs.sum(axis=-1),
        }

    async def close(self) -> None:
        await self.engine.close()

    async def _answers(self, order: Order, is_cancelled: Callable[[], bool]) -> list[list[TokenLogprob]]:
        try:
            if order.beam_width == 1:
                return [await self._sample(order, is_cancelled)]
            return await Searcher(self.engine, self.shard, self.capabilities, _SEQUENCE, order).best(is_cancelled)
        finally:
            await self.engine.step(Batch(self.shard, (), np.empty(0, np.int64), releases=(_SEQUENCE,)))
            await self.engine.release(_SEQUENCE)

    async def _sample(self, order: Order, is_cancelled: Callable[[], bool]) -> list[TokenLogprob]:
        text, answer = list(order.prompt), list[TokenLogprob]()
        await self._prefill(order.prompt[:-1])
        while len(answer) < order.max_tokens and not is_cancelled():
            logits = (await self.engine.infer_tensor(_SEQUENCE, self.shard, np.array([text[-1:]])))[0, -1]
            token = NumpySampler(order.settings, len(text), _steering(text, order)).sample(logits).item()
            if token in order.end_ids:
                break
            text.append(token)
            answer.append(TokenLogprob.from_logits(logits, token))
            if order.stops_after(text[len(order.prompt) :]):
                break
        return answer

    async def _prefill(self, tokens: tuple[int, ...]) -> None:
        """By `step`, which computes no logits for these."""
        for start in range(0, len(tokens), size := self.capabilities.prefill_chunk):
            chunk = np.array(tokens[start : start + size], np.int64)
            await self.engine.step(Batch(self.shard, (Row(_SEQUENCE, start, len(chunk)),), chunk))


def _steering(text: list[int], order: Order) -> Steering:
    mask = np.packbits(order.allowed(text), bitorder="little")
    return Steering(repeated=np.array(text), repetition_penalty=order.repetition_penalty, allowed=mask)
