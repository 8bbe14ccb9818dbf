"""A model that is ready for requests, wherever its stages are."""

import asyncio
from dataclasses import dataclass

from infercore.contract import ModelInfo, RequestError, SamplingParams, Tokenizer
from infercore.llm.choosing import Placement
from infercore.models import Checkpoint
from infercore.runtime.delegation import check_honoured
from infercore.runtime.driver import Driver
from infercore.runtime.stage import Stage
from infercore.sampling.defaults import read_defaults, resolve
from infercore.text.borrowed import EngineTokenizer
from infercore.text.template import ChatTemplate


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """Everything that a request needs. In a cluster, the stages under the driver may change."""

    model_id: str
    model: Checkpoint | ModelInfo
    max_context: int
    tokenizer: Tokenizer
    defaults: SamplingParams
    driver: Driver

    @property
    def context_length(self) -> int:
        return min(self.max_context, self.driver.scheduler.limits.kv_tokens)

    def check(self, params: SamplingParams) -> None:
        """Refuse what the last stage cannot do."""
        able = self.driver.pipeline.stages[-1].capabilities
        has_logits = able.logits and (isinstance(self.model, Checkpoint) or self.model.has_logits)
        if able.generates is not None:
            check_honoured(able.generates, params, resolve(params, self.defaults, 0, self.tokenizer.vocab_size)[0])
        elif not has_logits and (params.logprobs, params.prompt_logprobs) != (None, None):
            raise RequestError(f"{self.model_id} has no log-probabilities.", "logprobs")


async def read_small_files(placement: Placement) -> SamplingParams:
    """Return the model's defaults. A fault in its tokenizer shows here too, before any long download."""
    if isinstance(model := placement.model, ModelInfo):
        return SamplingParams()
    await asyncio.to_thread(lambda: placement.tokenizer or model.tokenizer)
    return read_defaults(model.generation_config)


def tokenizer_of(placement: Placement, first: Stage) -> Tokenizer:
    if placement.tokenizer is not None:
        return placement.tokenizer
    if isinstance(model := placement.model, ModelInfo):
        return EngineTokenizer(
            engine=first.engine,
            shard=first.shard,
            vocab_size=model.vocab_size,
            eos_token_ids=frozenset(model.eos_token_ids),
            template=ChatTemplate(model.chat_template).render,
        )
    own = model.tokenizer
    if first.capabilities.reads_checkpoint:
        return own
    return EngineTokenizer(
        engine=first.engine,
        shard=first.shard,
        vocab_size=own.vocab_size,
        eos_token_ids=own.eos_token_ids,
        template=own.render_chat,
        bos_token_id=own.bos_token_id,
    )
