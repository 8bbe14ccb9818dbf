"""A token with an infinite embedding, and a logit processor that raises, beside sound requests on each engine."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from infercore import AsyncLLM, EngineError, SamplingParams, hookimpl
from infercore.plugins import Registry
from infercore.sampling import LogitProcessor
from infercore.testing.checkpoint import WINDOWED, write_checkpoint, write_hybrid
from tests.support.checkpoints import edit_json
from tests.support.paged import paged_registry

pytestmark = pytest.mark.slow

BAD = 200
PARAMS = SamplingParams(max_tokens=6, ignore_eos=True, banned_token_ids=[BAD])
GOOD = [list(range(length)) for length in (1, 5, 21, 40)]
MODELS = {
    "llama": write_checkpoint,
    "windowed": lambda path: write_checkpoint(path, **WINDOWED),
    "hybrid": write_hybrid,
}
ENGINES = [(engine, model) for engine in ("native", "onnx", "torch", "paged", "mlx") for model in MODELS]


class Plugin:
    @hookimpl
    def infercore_logit_processors(self):
        return [LogitProcessor("broken", lambda *_: 1 / 0)]


@pytest.mark.parametrize(("engine", "model"), [pair for pair in ENGINES if pair != ("onnx", "hybrid")])
async def test_only_the_bad_request_fails(tmp_path, engine, model):
    tensors = load_file(path := MODELS[model](tmp_path) / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    tensors["model.embed_tokens.weight"][BAD] = np.inf
    save_file(tensors, path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=False)
    (registry := paged_registry() if engine == "paged" else Registry.installed()).register(Plugin())
    options = {"engine": engine.replace("paged", "torch"), "dtype": "float32", "max_context": 128, "threads": 1}

    async def sound(llm):
        return [result.tokens for result in await llm.generate(GOOD, PARAMS)]

    async with AsyncLLM(tmp_path, registry=registry, **options) as llm:
        expected = await sound(llm)
    poison = [*range(30), BAD, *range(30)]
    async with AsyncLLM(tmp_path, registry=registry, **options) as llm:
        for prompt, params, message in (
            (poison, SamplingParams(max_tokens=0, prompt_logprobs=2), "damaged"),
            (poison, PARAMS, "damaged"),
            ([BAD], replace(PARAMS, temperature=1, top_p=0.9, logprobs=1), "damaged"),
            ([7], replace(PARAMS, logit_processors={"broken": {}}), "broken raised ZeroDivisionError"),
        ):
            error, others = await asyncio.gather(llm.generate(prompt, params), sound(llm), return_exceptions=True)
            assert (type(error), message in str(error), others) == (EngineError, True, expected)
            assert await sound(llm) == expected  # in the memory that the bad one has left
