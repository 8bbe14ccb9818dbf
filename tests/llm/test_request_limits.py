"""Limits hold for a whole request, and what its prompts share is made once."""

import multiprocessing
import sys
import tracemalloc

import pytest

from infercore import LLM, ConfigError, RequestError, SamplingParams
from infercore.frontend import input_processor
from infercore_dummy import StatefulEngine
from tests.support.engines import Stateful

ONE = SamplingParams(max_tokens=1)


@pytest.mark.parametrize(
    ("prompts", "controls", "message"),
    [
        (["a"] * 128, {"documents": ["x" * 20_000]}, "prompt tokens or more, and the limit is 2097152"),
        (["a" * 20_000], {"n": 128}, "prompt tokens or more, and the limit is 2097152"),
        (["a" * 400] * 128, {"prompt_logprobs": 20}, "log-probabilities or more, and the limit is 1000000"),
        ([[{"role": "assistant", "tool_calls": [{"name": "f"}] * 2049}] * 2], {}, "4098 tool calls"),
    ],
    ids=["documents", "n", "logprobs", "tool calls"],
)
async def test_fields_that_are_within_their_own_limits_may_together_be_too_much(prompts, controls, message):
    async with Stateful() as llm:
        with pytest.raises(RequestError, match=message):
            await llm.submit(prompts, SamplingParams(max_tokens=1, **controls))
        assert llm.status()["waiting"] == 0


async def test_biases_count_for_each_answer(monkeypatch):
    monkeypatch.setattr("infercore.frontend.totals.MAX_BIASES", 1000)
    async with Stateful() as llm:
        with pytest.raises(RequestError, match="1200 biases"):
            await llm.submit(["a", "b"], SamplingParams(n=3, logit_bias=dict.fromkeys(range(200), 1)))


async def test_text_that_is_far_too_long_is_refused_from_its_first_slices():
    lengths = []

    class Measuring(StatefulEngine):
        async def encode(self, shard, prompt):
            lengths.append(len(prompt))
            return await super().encode(shard, prompt)

    async with Stateful(Measuring) as llm:
        with pytest.raises(RequestError, match="more than 65536 tokens") as refusal:
            await llm.generate("\U0001f600" * 1_000_000, ONE)
        assert (refusal.value.code, sum(lengths)) == ("context_length_exceeded", 2**15)
        with pytest.raises(RequestError, match="has 40000 tokens"):
            await llm.generate("a" * 40_000, ONE)
        assert len(await llm.tokenize("a" * 300_000)) == 300_000


async def test_bad_words_are_built_once_for_a_request_and_in_linear_size(monkeypatch):
    built, build = [], input_processor.BadWords
    monkeypatch.setattr(input_processor, "BadWords", lambda *arguments: built.append(1) or build(*arguments))
    params = SamplingParams(max_tokens=1, bad_words=[f"{index:03}{'😀' * 253}" for index in range(256)])
    async with Stateful() as llm:
        tracemalloc.start()
        try:
            (await llm.submit([str(index) for index in range(128)], params)).cancel()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert len(built) == 1
    assert peak < 4 * 2**20


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot fork.")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_told_what_to_do_and_the_parent_goes_on():
    def child():
        for call in (lambda: llm.generate("a", ONE), lambda: next(llm.stream("a", ONE))):
            with pytest.raises(ConfigError, match="'spawn' start method"):
                call()
        llm.close()

    with LLM("dummy-stateful", engine="dummy") as llm:
        (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
        process.join(60)
        assert process.exitcode == 0
        assert llm.generate("a", ONE)[0].tokens


@pytest.mark.parametrize("length", [3, 100])
@pytest.mark.parametrize("max_tokens", [0, 4])
async def test_a_prompt_is_scored_once_for_all_its_answers(length, max_tokens):
    scored = []

    class Counting(StatefulEngine):
        def forward(self, batch, wanted):
            scored.extend(target for row in batch.rows for target in row.targets)
            return super().forward(batch, wanted)

    prompts, params = ["ab" * length, "c" * length], SamplingParams(max_tokens=max_tokens, prompt_logprobs=1, n=5)
    async with Stateful(Counting, prefill_chunk=8) as llm:
        firsts = {}
        async for delta in await llm.submit(prompts, params):
            firsts.setdefault(delta.index, delta.prompt_logprobs)
        assert len(scored) == 3 * length - 2
        alone = await llm.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=1))
    assert firsts == {index: alone[index // 5].prompt_logprobs for index in range(10)}
