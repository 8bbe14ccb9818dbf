"""A model that is ready for requests, wherever its stages are."""

from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass, field, replace

from infercore.contract import RequestError, SamplingParams, Tokenizer
from infercore.frontend.inbox import Pacer
from infercore.frontend.input_processor import InputProcessor, Request
from infercore.frontend.pooling import PoolingProcessor
from infercore.frontend.prompts import Prompt
from infercore.llm.placement import Placement
from infercore.models.model import Model
from infercore.models.pooler import Task
from infercore.runtime.fleet import Fleet
from infercore.runtime.stage import Stage
from infercore.sampling.defaults import read_defaults

_KINDS = {"generate": "a model that generates text", "embed": "an embedding model", "rerank": "a reranker"}


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """Everything that a request needs. In a cluster, the fleet's stages may change."""

    model_id: str
    model: Model
    max_context: int
    tokenizer: Tokenizer
    input_processor: InputProcessor
    fleet: Fleet
    pooling: PoolingProcessor | None = None
    pacer: Pacer = field(default_factory=Pacer)

    @property
    def context_length(self) -> int:
        return min(self.max_context, *(driver.limits.kv_tokens for driver in self.fleet.usable))

    def require(self, task: Task) -> None:
        if (own := self.model.task) != task:
            advice = " Give --pooling to embed with its hidden states." * (task == "embed" and own == "generate")
            message = f"{self.model_id} is {_KINDS[own]}, and this request needs {_KINDS[task]}.{advice}"
            raise RequestError(message, "model", "model_not_supported")

    def process(self, prompts: Iterable[tuple[Prompt, SamplingParams]]) -> AsyncGenerator[Request, None]:
        self.require("generate")
        driver = self.fleet.usable[0]
        last = driver.stages[-1].capabilities
        able = replace(last, logits=last.logits and self.model.has_logits, cache=driver.limits.cache)
        return self.input_processor.process(prompts, able, self.context_length)


async def read_small_files(placement: Placement) -> SamplingParams:
    """Return the model's defaults. A fault in its tokenizer shows here too, before any long download."""
    await placement.read_tokenizer()
    return read_defaults(placement.model.generation_config)


def tokenizer_of(placement: Placement, first: Stage) -> Tokenizer:
    """Return the user's choice, or else the tokenizer that the first stage's engine goes by."""
    own = placement.model.tokenizer if placement.tokenizer is None and first.capabilities.reads_checkpoint else None
    return placement.tokenizer or own or placement.model.engine_tokenizer(first.engine, first.shard)
