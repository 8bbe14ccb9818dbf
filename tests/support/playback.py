"""The server on a port, with a real tokenizer, template and scheduler, and a model that plays back replies."""

import asyncio
import socket
from contextlib import asynccontextmanager

import anthropic
import numpy as np
import openai
import uvicorn

from infercore import AsyncLLM, Capabilities, EngineSpec, TunedEngine
from infercore.server.app import create_app
from tests.support.engines import registry_of


class PlaybackEngine(TunedEngine):
    """It needs no cache, since a row's position says which token of `reply` comes next."""

    reads_checkpoint = True  # without it, text goes through the engine's `encode` and `decode`

    def __init__(self, config):
        super().__init__(config)
        self.reply = []

    def prepare(self, shard):
        return Capabilities(prefill_chunk=4096, fork=True, rewind=True, reads_checkpoint=self.reads_checkpoint)

    def forward(self, batch, wanted):
        samplers = [row.sampler for row in batch.rows if row.sampler is not None]
        logits = np.full((len(samplers), self.config.checkpoint.spec.vocab_size), -100, np.float32)
        for own, sampler in zip(logits, samplers, strict=True):
            own[self.reply[min(sampler.position - sampler.settings.prompt_length, len(self.reply) - 1)]] = 0
        return logits

    def copy_cache(self, source, target, length):
        pass

    def move_cache(self, source, target, length):
        pass

    def drop_cache(self, sequence_id):
        pass


class Playback(AsyncLLM):
    """`tokens` are those of the last prompt. `openai` and `anthropic` are the official clients."""

    def __init__(self, folder):
        def create(config):
            self._player = PlaybackEngine(config)
            return self._player

        registry = registry_of(EngineSpec("playback", create, summary="plays back a reply", priority=None))
        super().__init__(folder, engine="playback", registry=registry)

    async def say(self, reply):
        self._player.reply = await self.tokenizer.encode(reply, add_special_tokens=False)

    async def submit(self, prompts, params):
        generation = await super().submit(prompts, params)
        self.tokens = list(generation.prompts[0])
        return generation

    async def prompt(self):
        return await self.detokenize(self.tokens)


@asynccontextmanager
async def playback(folder):
    async with Playback(folder) as llm:
        server = uvicorn.Server(uvicorn.Config(create_app(llm), lifespan="off", ws="none", log_config=None))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            serving = asyncio.create_task(server.serve([listener]))
            url, options = f"http://127.0.0.1:{listener.getsockname()[1]}", {"api_key": "none", "max_retries": 0}
            try:
                async with (
                    openai.AsyncOpenAI(base_url=f"{url}/v1", **options) as llm.openai,
                    anthropic.AsyncAnthropic(base_url=url, **options) as llm.anthropic,
                ):
                    yield llm
            finally:
                server.should_exit = True
                await serving
