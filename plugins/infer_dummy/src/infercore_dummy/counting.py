"""The `dummy` model, on an engine that has the four required methods and nothing else."""

import numpy as np

from infercore import InferenceEngine, ModelInfo, Sampler, Shard
from infercore.contract import Array

END = 69
LAST_COUNTED = 10
MODEL = ModelInfo(n_layers=8, context_length=32_768, vocab_size=1000, eos_token_ids=frozenset({END}), has_logits=False)


class DummyEngine(InferenceEngine):
    """Counts from 2 to 10 whatever the prompt and the split, and says `dummy` for each number."""

    async def encode(self, shard: Shard, prompt: str) -> Array:
        return np.array([1])

    async def infer_tensor(self, request_id: str, shard: Shard, input_data: Array) -> Array:
        return input_data + 1 if shard.is_last_layer() else input_data

    async def sample(self, x: Array, sampler: Sampler | None = None) -> Array:
        last = np.ravel(x)[-1:]
        return np.array([END]) if last[0] > LAST_COUNTED else last

    async def decode(self, shard: Shard, tokens: Array) -> str:
        return "dummy" * np.size(tokens)
