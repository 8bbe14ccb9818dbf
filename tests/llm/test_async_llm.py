import asyncio
import threading
from contextlib import aclosing

import pytest

from infercore import ConfigError, EngineError, OverloadedError, RequestError, SamplingParams, UnavailableError
from infercore_dummy import StatefulEngine
from tests.support.engines import Stateful, until

SHORT = SamplingParams(max_tokens=20)
PROMPTS = [f"prompt {index} " * (index + 1) for index in range(16)]


async def texts(llm, prompts, params=SHORT):
    return [result.text for result in await llm.generate(prompts, params)]


@pytest.mark.parametrize("params", [SHORT, SamplingParams(max_tokens=20, seed=7)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"split": [3, 5]},
        {"split": [1, 0, 6, 1], "prefill_chunk": 8},
        {"kv_tokens": 200},
        {"max_sequences": 2, "max_queue": 0},
    ],
)
async def test_sixteen_prompts_at_once_answer_as_they_do_alone(options, params):
    expected = []
    for prompt in PROMPTS:
        async with Stateful() as llm:
            expected += await texts(llm, prompt, params)
    async with Stateful(**options) as llm:
        assert await texts(llm, PROMPTS, params) == expected
    assert len(set(expected)) == 16


async def test_the_same_prompt_twice_is_cached_and_answers_the_same():
    async with Stateful() as llm:
        (first,), (second,) = await llm.generate("hello there", SHORT), await llm.generate("hello there", SHORT)
    assert first.text == second.text
    assert (first.usage.cached_tokens, second.usage.cached_tokens) == (0, 10)


async def test_seeds_and_choices_differ_and_repeat():
    async with Stateful() as llm:
        answers = [(await texts(llm, "hi", SamplingParams(max_tokens=20, seed=seed)))[0] for seed in (1, 2, -3, 1)]
        (several,) = await llm.generate("hi", SamplingParams(max_tokens=20, seed=1, n=3))
    assert len(set(answers)) == 3
    assert answers[0] == answers[3] == several.text
    assert len({choice.text for choice in several.choices}) == 3
    assert (several.usage.prompt_tokens, several.usage.completion_tokens) == (2, 60)


@pytest.mark.parametrize(
    ("params", "text", "reason"),
    [
        ({}, "one 😀 two", "stop"),
        ({"stop": ["e 😀", "zzz"]}, "on", "stop"),
        ({"stop": "two!"}, "one 😀 two", "stop"),
        ({"stop": "ne x", "max_tokens": 4}, "one ", "length"),
        ({"max_tokens": 6}, "one ", "length"),
        ({"max_tokens": 0}, "", "length"),
        ({"max_tokens": 16, "ignore_eos": True}, "one 😀 twoone", "length"),
    ],
)
async def test_an_answer_ends_where_it_should_streamed_or_not(params, text, reason):
    async with Stateful(reply="one 😀 two") as llm:
        (result,) = await llm.generate("hi", SamplingParams(**params))
        deltas = [delta async for delta in llm.stream("hi", SamplingParams(**params))]
    assert (result.text, result.finish_reason) == (text, reason)
    assert "".join(delta.text for delta in deltas) == text
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + [reason]


async def test_an_answer_ends_with_the_context():
    async with Stateful(max_context=10) as llm:
        (result,) = await llm.generate("123456", SamplingParams(max_tokens=1000))
    assert (len(result.tokens), result.finish_reason) == (4, "length")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ("x" * 10, "10 tokens, and the context holds 10"),
        ("x" * 2000, "2000 characters"),
        ([1, 257], "257"),
        ([1, -1], "-1"),
        ([1, 2.0], r"2\.0"),
        ("\ud800", "Unicode"),
        ([{"role": "user"}], "content"),
        (None, "must be text"),
    ],
)
async def test_a_bad_prompt_is_refused_and_the_next_works(prompt, message):
    async with Stateful(max_context=10) as llm:
        with pytest.raises(RequestError, match=message):
            await llm.generate([prompt])
        assert await texts(llm, "hi") != [""]


async def test_cancelling_frees_every_stage():
    async with Stateful(split=[2, 3, 3]) as llm:
        async with aclosing(llm.stream("hi")) as deltas:
            await anext(deltas)
            waiting = asyncio.create_task(llm.generate(["a", "b"]))
            await until(lambda: all(len(engine.caches) == 3 for engine in llm.engines))
        waiting.cancel()
        await until(lambda: not any(engine.caches for engine in llm.engines))
        assert llm.status()["running"] == llm.status()["cache"]["running_tokens"] == 0


async def test_a_full_queue_refuses_and_then_recovers():
    async with Stateful(max_sequences=1, max_queue=1) as llm:
        with await llm.submit(["a", "b"]), pytest.raises(OverloadedError):
            await llm.submit(["c"])
        assert await texts(llm, "c") != [""]


@pytest.mark.parametrize("faulty_layer", [0, 7])
async def test_an_exception_fails_only_its_own_step(faulty_layer):
    class Faulty(StatefulEngine):
        def forward(self, batch, wanted):
            if faulty_layer in batch.shard.layers and ord("!") in batch.tokens:
                raise RuntimeError("the device is on fire")
            return super().forward(batch, wanted)

    async with Stateful(Faulty, split=[4, 4], max_sequences=1) as llm:
        expected = await texts(llm, "fine")
        failed, queued = await asyncio.gather(texts(llm, "fine!"), texts(llm, "fine"), return_exceptions=True)
        assert [len(engine.caches) for engine in llm.engines] == [1, 1]
    assert isinstance(failed, EngineError)
    assert "on fire" in str(failed)
    assert queued == expected


async def test_stages_work_at_the_same_time():
    meeting, met = threading.Barrier(2), threading.Event()

    class Meeting(StatefulEngine):
        """The first stage's second step and the second stage's first wait for each other."""

        steps = 0

        def forward(self, batch, wanted):
            self.steps += 1
            if self.steps == (2 if batch.shard.is_first_layer() else 1):
                meeting.wait(timeout=30)
                met.set()
            return super().forward(batch, wanted)

    async with Stateful(Meeting, split=[4, 4], prefill_chunk=4) as llm:
        await llm.generate(["aaaa", "bbbb"], SHORT)
    assert met.is_set()


async def test_closing_fails_what_is_unfinished():
    async with Stateful(max_sequences=1) as llm:
        generation = await llm.submit(["a", "b"])
        await anext(generation)
    with pytest.raises(UnavailableError):
        await generation.results()
    with pytest.raises(UnavailableError):
        await llm.generate("a")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": [3, 3]}, "6 layers, but dummy-stateful has 8"),
        ({"quantize": "int8"}, "no quantize 'int8'"),
        ({"dtype": "float16"}, "no dtype 'float16'"),
        ({"device": "cuda"}, "no device 'cuda'"),
        ({"max_context": 10**6}, "context of 32768"),
        ({"max_context": 100, "kv_tokens": 50}, "holds 50 tokens"),
        ({"threads": 0}, "threads"),
        ({"memory": -1}, "memory"),
        ({"split": 8}, "split"),
        ({"delay": "soon"}, "delay"),
    ],
)
async def test_a_setting_that_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        await Stateful(**options).start()


async def test_starts_and_closes_take_turns():
    llm = Stateful()
    await asyncio.gather(llm.start(), llm.start(), llm.close())
    assert (len(llm.engines), llm.ready) == (1, False)


async def test_a_request_for_too_many_log_probabilities_is_refused_early():
    async with Stateful() as llm:
        with pytest.raises(RequestError, match="limit is 1000000"):
            await llm.submit(["hi"], SamplingParams(n=2, logprobs=20))
        assert llm.status()["waiting"] == 0
