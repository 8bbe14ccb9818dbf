"""Drives an engine that generates by itself. The scheduler still queues and admits, but plans no tokens."""

import asyncio
import logging
import sys
from contextlib import aclosing
from dataclasses import replace

from infercore.contract import (
    EngineError,
    InfercoreError,
    RequestError,
    RowOutput,
    SamplerSettings,
    SamplingParams,
    UnavailableError,
    WholeRequest,
)
from infercore.runtime.driver import Driver
from infercore.runtime.pipeline import LocalPipeline
from infercore.runtime.plan import Limits
from infercore.runtime.sequence import FinishReason, Progress, Sequence
from infercore.runtime.stage import NOT_A_NUMBER, has_nan

logger = logging.getLogger(__name__)


class Delegate(Driver):
    """A prompt is admitted whole, and stays in flight until its answer ends."""

    def __init__(self, pipeline: LocalPipeline, limits: Limits) -> None:
        super().__init__(pipeline, replace(limits, prefill_chunk=sys.maxsize, fork=False))
        (self._stage,) = pipeline.stages
        self._answers: dict[Sequence, asyncio.Task[None]] = {}

    def stop(self, sequence: Sequence, *, keep_cache: bool) -> None:
        super().stop(sequence, keep_cache=False)
        if answer := self._answers.pop(sequence, None):
            answer.cancel()

    def refuse(self, reason: str) -> None:
        super().refuse(reason)
        while self._answers:
            self._answers.popitem()[1].cancel()

    def _launch(self) -> None:
        self._waking = False
        while not self._is_paused and (plan := self._scheduler.schedule()):
            for sequence in plan.sequences:
                self._flights.add(answer := self._loop.create_task(self._answer(sequence)))
                answer.add_done_callback(self._flights.discard)
                self._answers[sequence] = answer

    async def _answer(self, sequence: Sequence) -> None:
        try:
            last = Progress(finish_reason=await self._relay(sequence))
        except UnavailableError as error:
            self._sit_out(error)
            return
        except Exception as error:
            logger.error("The %s failed: %s", self._stage, error, exc_info=logger.isEnabledFor(logging.DEBUG))
            is_explained = isinstance(error, InfercoreError)
            last = Progress(error=error if is_explained else EngineError(f"The {self._stage} failed: {error}"))
        self._answers.pop(sequence, None)
        self.stop(sequence, keep_cache=False)
        sequence.notify(last)

    async def _relay(self, sequence: Sequence) -> FinishReason:
        if not (left := sequence.max_length - sequence.prompt_length):
            return "length"
        request = WholeRequest(
            prompt=tuple(sequence.tokens),
            max_tokens=left,
            settings=sequence.settings,
            end_ids=sequence.end_ids,
            logprobs=sequence.logprobs is not None,
        )
        async with aclosing(self._stage.engine.generate(request)) as outputs:
            async for output in outputs:
                if len(output.logprobs) != request.logprobs * len(output.tokens):
                    raise EngineError("The engine did not return one log-probability for each token.")
                if output.error is not None or has_nan(output):
                    raise EngineError(f"The {self._stage} failed: {output.error or NOT_A_NUMBER}")
                for index, token in enumerate(output.tokens):
                    if token in sequence.end_ids:
                        return "stop"
                    if not 0 <= token < (sequence.settings.vocab_size or sys.maxsize):
                        raise EngineError(f"The engine gave the token {token}, which --model does not have.")
                    sequence.notify(Progress(RowOutput((token,), output.logprobs[index : index + 1])))
                    if not (left := left - 1):
                        return "length"
        return "stop"


def check_honoured(
    honoured: tuple[str, ...], params: SamplingParams, settings: SamplerSettings, steering: list[str]
) -> None:
    """Refuse, by name, an option that such an engine would ignore. `settings` has the model's defaults filled in."""
    samples = not settings.is_greedy
    used = {
        "temperature": samples,
        "top_k": samples and settings.top_k > 0,
        "top_p": samples and settings.top_p < 1,
        "min_p": samples and settings.min_p > 0,
        "seed": samples and params.seed is not None,
        "n": samples and params.n > 1 and "seed" not in honoured,  # or the answers might all be the same
        "ignore_eos": params.ignore_eos,
        "logprobs": params.logprobs is not None,
        "top_logprobs": bool(params.logprobs),
        "prompt_logprobs": params.prompt_logprobs is not None,
        **dict.fromkeys(steering, True),
    }
    for name in (name for name, is_used in used.items() if is_used and name not in honoured):
        listed = ", ".join(honoured) or "none"
        raise RequestError(f"This model generates by itself, and cannot honour {name}. It honours: {listed}.", name)
