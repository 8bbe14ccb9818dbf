"""A model that is ready for requests, wherever its stages are."""

import asyncio
from dataclasses import dataclass, replace

from infercore.contract import ModelInfo, SamplingParams, Tokenizer
from infercore.frontend.input_processor import InputProcessor, Request
from infercore.frontend.prompts import Prompt
from infercore.llm.placement import Placement
from infercore.models import Checkpoint
from infercore.runtime.fleet import Fleet
from infercore.runtime.stage import Stage
from infercore.sampling.defaults import read_defaults
from infercore.tokenization.engine import EngineTokenizer
from infercore.tokenization.template import ChatTemplate


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """Everything that a request needs. In a cluster, the fleet's stages may change."""

    model_id: str
    model: Checkpoint | ModelInfo
    max_context: int
    tokenizer: Tokenizer
    input_processor: InputProcessor
    fleet: Fleet

    @property
    def context_length(self) -> int:
        return min(self.max_context, *(driver.scheduler.limits.kv_tokens for driver in self.fleet.usable))

    async def process(self, prompt: Prompt, params: SamplingParams) -> Request:
        able = self.fleet.usable[0].pipeline.stages[-1].capabilities
        if isinstance(self.model, ModelInfo) and not self.model.has_logits:
            able = replace(able, logits=False)
        return await self.input_processor.process(prompt, params, able, self.context_length)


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
