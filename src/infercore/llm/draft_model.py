"""The draft model for speculative decoding, from `--draft-model`."""

import asyncio
import logging
import os
from contextlib import AsyncExitStack
from dataclasses import replace

from infercore.contract import ConfigError, Shard
from infercore.llm.local import scratch_folder
from infercore.llm.options import Options
from infercore.llm.placement import Placement, place
from infercore.plugins.configs import MAX_SEQUENCES
from infercore.plugins.survey import estimate
from infercore.runtime.speculation.draft_model import DraftModel
from infercore.runtime.speculation.policy import Speculation
from infercore.runtime.stage import open_stage

logger = logging.getLogger(__name__)

_TOKENS_COMPARED = 512
_TOKENS_ON_A_DEVICE = 32_768


async def load_draft(served: Placement, options: Options, resources: AsyncExitStack) -> DraftModel:
    """Load it whole on this machine."""
    alone = replace(
        options.for_another_model(),
        memory=None,
        pooling="none",
        tokenizer=options.tokenizer,
        engine=next((engine.name for engine in served.engines), None),
        max_sequences=min(options.max_sequences * options.replicas, MAX_SEQUENCES),
        max_context=served.model_config.max_context,
        registry=served.registry,
    )
    draft = await asyncio.to_thread(place, os.fspath(options.draft_model or ""), alone, may_be_shorter=True)
    if await _spelling(draft) != await _spelling(served):
        raise ConfigError(
            f"{draft.model_config.model_id} cannot draft for {served.model_config.model_id}, since their tokens differ."
        )
    model_config = draft.model_config
    spec, shard = draft.engines[0], Shard(model_config.model_id, 0, draft.model.n_layers - 1, draft.model.n_layers)
    config = alone.device_config.configure(spec, model_config)
    # The served model will count on that memory too.
    config = replace(config, free_memory=config.free_memory // 2, snapshots=False)
    if (costs := await estimate(spec, config)).device_memory is not None:  # its cache would take all that is free
        config = replace(config, memory=costs.stage_memory(shard.layers, shard.n_layers, _TOKENS_ON_A_DEVICE))
    if options.random_weights:
        config = replace(config, cache_dir=scratch_folder(resources))
    stage = await open_stage(spec, config, shard, resources)
    if not stage.capabilities.rewind:
        raise ConfigError(f"The {spec.name} engine cannot rewind {model_config.model_id}, as a draft model needs.")
    logger.info("%s drafts on the %s.", model_config.model_id, stage)
    cost = draft.model.decode_cost / served.model.decode_cost
    reach = min(model_config.max_context, stage.capabilities.kv_tokens or model_config.max_context)
    return DraftModel(stage, Speculation(cost, reach), served.model.vocab_size, alone.max_sequences)


async def _spelling(placement: Placement) -> object:
    if (tokenizer := await placement.read_tokenizer()) is None:
        return placement.model.vocab_size
    sample = range(tokenizer.vocab_size - 1, -1, -1 - tokenizer.vocab_size // _TOKENS_COMPARED)
    return [(token, await tokenizer.token_bytes(token)) for token in sample]
