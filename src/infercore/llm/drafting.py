"""`--draft-model`."""

import asyncio
import logging
import os
from contextlib import AsyncExitStack
from dataclasses import replace

from infercore.contract import ConfigError, Shard
from infercore.llm.choosing import Placement, place
from infercore.llm.options import Options
from infercore.models import Checkpoint
from infercore.runtime.speculation.model import DraftModel
from infercore.runtime.stage import open_stage

logger = logging.getLogger(__name__)

_TOKENS_COMPARED = 512


async def load_draft(served: Placement, options: Options, resources: AsyncExitStack) -> tuple[DraftModel, float]:
    """Load it whole on this machine. Return it with the time of its step, where the served model's takes 1."""
    alone = replace(
        options,
        **dict.fromkeys(("split", "memory", "max_context", "draft_model")),  # type: ignore[arg-type]
        engine=next((engine.name for engine in served.engines), None),
        peers=(),
        discover=False,
        registry=served.registry,
    )
    draft = await asyncio.to_thread(place, os.fspath(options.draft_model or ""), alone)
    if await _spelling(draft) != await _spelling(served):
        raise ConfigError(f"{draft.task.model_id} cannot draft for {served.task.model_id}, since their tokens differ.")
    task = replace(draft.task, max_context=min(draft.task.max_context, served.task.max_context))
    spec, shard = draft.engines[0], Shard(task.model_id, 0, draft.n_layers - 1, draft.n_layers)
    stage = await open_stage(spec, alone.lending.configure(spec, task), shard, resources)
    if not stage.capabilities.rewind:
        raise ConfigError(f"The {spec.name} engine cannot rewind, which a draft model needs.")
    logger.info("%s drafts on the %s.", task.model_id, stage)
    vocab_size = (served.model.spec if isinstance(served.model, Checkpoint) else served.model).vocab_size
    return DraftModel(stage, task.max_context, vocab_size), _size(draft) / _size(served)


async def _spelling(placement: Placement) -> object:
    if not isinstance(model := placement.model, Checkpoint):
        return model.vocab_size
    tokenizer = await asyncio.to_thread(lambda: placement.tokenizer or model.tokenizer)
    sample = range(tokenizer.vocab_size - 1, -1, -1 - tokenizer.vocab_size // _TOKENS_COMPARED)
    return [(token, await tokenizer.token_bytes(token)) for token in sample]


def _size(placement: Placement) -> int:
    """What a step reads."""
    if not isinstance(placement.model, Checkpoint):
        return placement.n_layers
    spec = placement.model.spec
    return spec.n_layers * (spec.layer_parameters - spec.idle_parameters) + spec.vocab_size * spec.hidden_size
