"""The engine. Whether its model is a hosted stage or generates by itself, it learns from the server."""

import asyncio
from collections.abc import AsyncGenerator

import numpy as np

from infercore import (
    Batch,
    Capabilities,
    ConfigError,
    EngineConfig,
    EngineError,
    InferenceEngine,
    RowOutput,
    Sampler,
    SamplerSettings,
    Shard,
    StepResult,
)
from infercore.contract import Array, Costs, WholeRequest
from infercore.sampling import NumpySampler
from infercore_triton.client.generator import Generator
from infercore_triton.client.server import Server
from infercore_triton.client.stage import RemoteStage
from infercore_triton.messages import REQUEST


class TritonEngine(InferenceEngine):
    """The checkpoint gives it the tokenizer and the model's sizes. It reads no weights."""

    def __init__(self, config: EngineConfig) -> None:
        assert config.checkpoint is not None  # it has no model of its own
        self._config, self._checkpoint = config, config.checkpoint
        self._server: Server | None = None
        self._model: RemoteStage | Generator | None = None

    async def estimate(self) -> Costs:
        if isinstance(model := await self._connect(), Generator):
            raise ConfigError(f"{self._server} generates by itself, so it cannot be part of a cluster.")
        return await model.estimate()

    async def load(self, shard: Shard) -> Capabilities:
        if isinstance(model := await self._connect(), RemoteStage):
            return await model.open(shard)
        if self._config.dtype or self._config.quantize:
            raise ConfigError(f"{self._server} has a precision of its own. Leave out --dtype and --quantize.")
        return Capabilities(generates=model.honoured, reads_checkpoint=True, device=str(self._server))

    async def step(self, batch: Batch) -> StepResult:
        if isinstance(self._model, Generator) and not batch.rows:  # the runtime asks whether the server is back
            assert self._server is not None
            self._model = Generator(self._server, await self._server.signature())
            return StepResult()
        return await self._stage.step(batch)

    def generate(self, request: WholeRequest) -> AsyncGenerator[RowOutput, None]:
        return self._model.generate(request) if isinstance(self._model, Generator) else super().generate(request)

    async def infer_tensor(self, request_id: str, shard: Shard, input_data: Array) -> Array:
        if self._model is None:
            await self.load(shard)
        return await self._stage.infer_tensor(request_id, input_data)

    async def release(self, request_id: str) -> None:
        if isinstance(self._model, RemoteStage):
            await self._model.release(request_id)

    async def encode(self, shard: Shard, prompt: str) -> Array:
        return np.array(await self._checkpoint.tokenizer.encode(prompt), np.int64)

    async def decode(self, shard: Shard, tokens: Array) -> str:
        return await self._checkpoint.tokenizer.decode(np.ravel(tokens).tolist())

    async def sample(self, x: Array, sampler: Sampler | None = None) -> Array:
        return (sampler or NumpySampler(SamplerSettings(vocab_size=self._checkpoint.tokenizer.vocab_size))).sample(x)

    async def close(self) -> None:
        if isinstance(self._model, RemoteStage):
            await self._model.close()
        if self._server is not None:
            await self._server.close()

    @property
    def _stage(self) -> RemoteStage:
        if not isinstance(self._model, RemoteStage):
            raise EngineError("Only a hosted stage that has been loaded takes tensors.")
        return self._model

    async def _connect(self) -> RemoteStage | Generator:
        if self._model is None:
            options = self._config.options
            self._server = server = self._server or Server(options.get("url", ""), options.get("model"))
            if REQUEST in (signature := await server.signature()).inputs:
                fingerprint = await asyncio.to_thread(lambda: self._checkpoint.fingerprint)
                self._model = RemoteStage(server, self._config, fingerprint)
            else:
                self._model = Generator(server, signature)
        return self._model
