"""The prefix cache on disk, where a test can see its files and its log."""

import logging
import random

from infercore import AsyncLLM, SamplingParams
from infercore.runtime.disk.folder import SUBFOLDER

SAMPLED = SamplingParams(max_tokens=8, temperature=1, seed=1, logprobs=0, ignore_eos=True)
DENSE, HYBRID = "dummy-stateful", "dummy-recurrent"


def text(length, seed=0):
    return "".join(random.Random(seed).choices("abcdefgh ", k=length))


def chat(question, system=None):
    return [{"role": "system", "content": system or text(700)}, {"role": "user", "content": question}]


def dummy(model, folder, **options):
    return AsyncLLM(model, engine="dummy", prefix_cache_dir=folder, **options)


async def answers(llm, *prompts):
    """Start the model, answer one prompt after another, and close it."""
    async with llm:
        return [(await llm.generate(prompt, SAMPLED))[0] for prompt in prompts]


async def reused(model, folder, *prompts, **options):
    """Return each prompt's cached tokens in a new start of a dummy, whose answers must be those with no disk."""
    results = await answers(dummy(model, folder, **options), *prompts)
    expected = await answers(dummy(model, None), *prompts)
    assert [(each.tokens, each.logprobs) for each in results] == [(each.tokens, each.logprobs) for each in expected]
    return [each.usage.cached_tokens for each in results]


def stored(folder, pattern="*"):
    """The files, by the position at which each ends."""
    return sorted((folder / SUBFOLDER).glob(pattern), key=end_of)


def end_of(path):
    return int(path.stem.partition("-")[2] or 0)


def complaints(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
