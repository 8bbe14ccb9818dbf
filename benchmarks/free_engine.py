"""An engine that costs nothing, for `benchmarks.host`. It uses only the public API, so any version can run it.

As a program, it streams the work on each line of its input through `AsyncLLM`, and prints the CPU seconds that took.
"""

import asyncio
import json
import sys
import time
from pathlib import Path

from infercore import (
    AsyncLLM,
    Batch,
    Capabilities,
    EngineConfig,
    EngineSpec,
    InferenceEngine,
    RowOutput,
    SamplingParams,
    Shard,
    StepResult,
    hookimpl,
)
from infercore.contract import Array, Sampler

_SPACING = 997  # between the places in the script of two answers


class FreeEngine(InferenceEngine):
    """Recites the token ids in the file `script`, each answer from a place that its seed chooses."""

    def __init__(self, config: EngineConfig) -> None:
        self._script = [RowOutput((token,)) for token in json.loads(Path(config.options["script"]).read_text())]

    async def load(self, shard: Shard) -> Capabilities:
        return Capabilities(prefill_chunk=2048, fork=True, rewind=True, reads_checkpoint=True)

    async def step(self, batch: Batch) -> StepResult:
        await asyncio.sleep(0.001)  # as with a device, the event loop is free during a step
        script, size, nothing = self._script, len(self._script), RowOutput()
        outputs = [
            script[(row.sampler.settings.seed * _SPACING + row.start) % size] if row.sampler else nothing
            for row in batch.rows
        ]
        return StepResult(outputs=tuple(outputs))

    async def encode(self, shard: Shard, prompt: str) -> Array:
        raise NotImplementedError

    async def decode(self, shard: Shard, tokens: Array) -> str:
        raise NotImplementedError

    async def infer_tensor(self, request_id: str, shard: Shard, input_data: Array) -> Array:
        raise NotImplementedError

    async def sample(self, x: Array, sampler: Sampler | None = None) -> Array:
        raise NotImplementedError


@hookimpl
def infercore_engines() -> list[EngineSpec]:
    return [EngineSpec("free", FreeEngine, priority=None, options=("script",), features=None, reads_weights=False)]


async def _stream_each_line(model: str, script: str, streams: str) -> None:
    async def read(prompt: str, params: SamplingParams) -> int:
        return sum([len(delta.tokens) async for delta in llm.stream(prompt, params)])

    async with AsyncLLM(model, engine="free", engine_options={"script": script}, max_sequences=int(streams)) as llm:
        for line in sys.stdin:
            work = [(prompt, SamplingParams(**controls)) for prompt, controls in json.loads(line)]
            started = time.process_time()
            counts = await asyncio.gather(*(read(*each) for each in work))
            print(json.dumps([time.process_time() - started, sum(counts)]), flush=True)


if __name__ == "__main__":
    asyncio.run(_stream_each_line(*sys.argv[1:]))
