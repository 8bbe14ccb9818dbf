"""While many answers stream, a reader gets several tokens at once. Nothing is lost, and no beginning or end waits."""

import asyncio
from dataclasses import replace

import pytest

from infercore import RowOutput, SamplingParams
from infercore.frontend import inbox
from infercore.frontend.inbox import Inbox, Pacer
from infercore.runtime.sequence import Progress
from tests.support.engines import Stateful, until

PARAMS = SamplingParams(max_tokens=30, temperature=1, seed=1, ignore_eos=True)


@pytest.fixture
def endless_interval(monkeypatch):
    monkeypatch.setattr(inbox, "INTERVAL_S", 3600)


def token(value):
    return Progress(RowOutput((value,)))


async def streams(count, params=PARAMS):
    """Return each stream's deltas, and what the first would be alone."""

    async def read(prompt):
        return [delta async for delta in llm.stream(prompt, params)]

    async with Stateful(max_sequences=count, speculate=False) as llm:
        (alone,) = await llm.generate("0", params)
        every = await asyncio.gather(*(read(str(index)) for index in range(count)))
        assert llm._meter.generated_tokens == (count + 1) * params.max_tokens
        assert sum(llm._meter.between_tokens.counts) == (count + 1) * (params.max_tokens - 1)
    return every, alone


@pytest.mark.usefixtures("endless_interval")
async def test_many_streams_get_the_same_answers_in_fewer_pieces():
    every, alone = await streams(80)
    assert "".join(delta.text for delta in every[0]) == alone.text
    assert tuple(each for delta in every[0] for each in delta.tokens) == alone.tokens
    assert {len(deltas[0].tokens) for deltas in every} == {1}
    assert len(every[0]) < 10


@pytest.mark.usefixtures("endless_interval")
@pytest.mark.parametrize(("count", "changes"), [(63, {}), (80, {"logprobs": 0})], ids=["few", "logprobs"])
async def test_other_streams_get_each_token_by_itself(count, changes):
    every, _ = await streams(count, replace(PARAMS, **changes))
    assert {len(delta.tokens) for deltas in every for delta in deltas} == {1}


@pytest.mark.usefixtures("endless_interval")
@pytest.mark.parametrize(
    ("stop", "min_tokens", "text"),
    [
        ("ab.", 0, "one aab two é😀 "),
        ("é😀", 0, "one aab two "),
        ("b two", 0, "one aa"),
        ("b two", 7, "one aab two é😀 ab. three a"),
    ],
)
async def test_a_stop_string_ends_a_paced_answer_before_another_step(monkeypatch, stop, min_tokens, text):
    async def read(prompt):
        with await llm.submit([prompt], params) as generation:
            return [delta async for delta in generation], generation._sequences[0]

    params = SamplingParams(max_tokens=99, stop=[stop], min_tokens=min_tokens)
    reply = "one aab two é😀 ab. three ab two" + " and more" * 9
    async with Stateful(max_sequences=80, speculate=False, reply=reply) as llm:
        plain_texts = {token: chr(token) * (token < 128) for token in range(llm.tokenizer.vocab_size)}
        monkeypatch.setattr(type(llm.tokenizer), "plain_texts", plain_texts, raising=False)
        (deltas, sequence), *_ = await asyncio.gather(*(read(str(index)) for index in range(80)))
    counts = [len(delta.tokens) for delta in deltas]
    assert "".join(delta.text for delta in deltas) == text
    assert sum(counts) == len((text + stop).encode()) == len(sequence.tokens) - sequence.prompt_length
    assert max(counts) > 1


@pytest.mark.usefixtures("endless_interval")
async def test_tokens_that_a_parser_reads_wait_but_stay_apart_so_that_its_parts_keep_their_order(monkeypatch):
    async def read(index):
        chat = [{"role": "user", "content": str(index)}]
        return [delta async for delta in llm.stream(chat, SamplingParams(tools=[tool]))]

    tool, waits, paced_arrival = {"type": "function", "function": {"name": "f"}}, [], Inbox.paced_arrival
    monkeypatch.setattr(
        Inbox, "paced_arrival", lambda *given, joins: waits.append(joins) or paced_arrival(*given, joins=joins)
    )
    reply = 'Look.<tool_call>{"name": "f", "arguments": {}}</tool_call>Waiting.'
    async with Stateful(max_sequences=80, speculate=False, reply=reply) as llm:
        deltas, *_ = await asyncio.gather(*map(read, range(80)))
    assert set(waits) == {False}
    assert max(len(delta.tokens) for delta in deltas) == 1
    assert [call.name for delta in deltas for call in delta.tool_calls] == ["f"]


async def test_a_sleeping_reader_is_woken_though_no_further_token_comes():
    own = Inbox(Pacer())
    for first in (1, 3):  # the second time, the interval has not passed
        arrival = own.paced_arrival(None, joins=True)
        own.put(0, token(first))
        own.put(0, token(first + 1))
        assert not arrival.done()
        await arrival
        assert own.take()[1].output.tokens == (first, first + 1)
        assert not own


@pytest.mark.parametrize("last", [Progress(error=ValueError()), Progress(RowOutput((3,)), "length")])
async def test_an_end_wakes_the_reader_at_once_and_follows_the_tokens_before_it(last):
    own = Inbox(Pacer())
    arrival = own.paced_arrival(None, joins=True)
    for progress in (token(1), token(2), last):
        own.put(0, progress)
    assert arrival.done()
    assert [own.take()[1] for _ in range(len(own))] == [Progress(RowOutput((1, 2))), last]


@pytest.mark.usefixtures("endless_interval")
async def test_a_reader_that_gives_up_waiting_loses_no_token_and_a_cancelled_one_gets_no_more():
    async with Stateful(max_sequences=80, speculate=False) as llm:
        (alone,) = await llm.generate("0", long := replace(PARAMS, max_tokens=400))
        with await llm.submit(["1"] * 70, long), await llm.submit(["0"], long) as generation:
            (sequence,), tokens = generation._sequences, ()
            for _ in range(2):
                tokens += (await anext(generation)).tokens
            for ending in ("gives up", "is cancelled"):
                reading, length = asyncio.ensure_future(anext(generation, None)), len(sequence.tokens)
                await until(lambda length=length: len(sequence.tokens) > length + 3)
                assert not reading.done()
                if ending == "gives up":
                    reading.cancel()
                    tokens += (await anext(generation)).tokens
                    assert tokens == alone.tokens[: len(sequence.tokens) - sequence.prompt_length]
            generation.cancel()
            assert await reading is None
