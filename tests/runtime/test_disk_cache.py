"""What the prefix cache on disk saves, restores and evicts, through `AsyncLLM`."""

import asyncio
import random
import stat
import threading
from dataclasses import replace

import pytest

from infercore import AsyncLLM, ConfigError
from infercore.runtime.disk import driver
from infercore.runtime.disk.folder import SUBFOLDER, PrefixFolder
from infercore_dummy import StatefulEngine
from tests.support.disk import DENSE, HYBRID, SAMPLED, answers, chat, dummy, end_of, reused, stored, text
from tests.support.engines import Stateful, until

both = pytest.mark.parametrize("model", [DENSE, HYBRID])


@pytest.fixture(autouse=True)
def no_complaints(caplog):
    """A fault costs only a recompute, so only the log would show it."""
    yield
    assert not [each for each in caplog.get_records("call") if each.levelname in ("WARNING", "ERROR")]


@pytest.mark.parametrize("split", [None, [3, 5]])
@pytest.mark.parametrize(("model", "length", "kept"), [(DENSE, 1000, 896), (DENSE, 1024, 896), (HYBRID, 1025, 1024)])
async def test_a_prompt_is_restored_after_a_restart(tmp_path, model, length, kept, split):
    assert await reused(model, tmp_path, text(length), split=split) == [0]
    assert await reused(model, tmp_path, text(length), text(length), split=split) == [kept, length - 1]


async def test_nothing_is_kept_of_a_short_prompt_or_of_an_answer(tmp_path):
    async with dummy(HYBRID, tmp_path) as llm:
        await llm.generate([text(512, 1), text(600)], replace(SAMPLED, max_tokens=200))
    assert [end_of(path) for path in stored(tmp_path)] == [128, 256, 384, 512, 599]


@pytest.mark.parametrize(("model", "shared"), [(DENSE, 640), (HYBRID, len("system: \nuser: ") + 700)])
async def test_another_conversation_reuses_the_system_prompt(tmp_path, model, shared):
    await reused(model, tmp_path, chat("A" * 300))
    assert await reused(model, tmp_path, chat("B" * 300)) == [shared]


async def test_short_questions_to_one_system_prompt_share_its_snapshot(tmp_path):
    await reused(HYBRID, tmp_path, *(chat(letter * 40) for letter in "ABC"))
    assert [path.suffix for path in stored(tmp_path)] == [".block"] * 5 + [".state"]


async def test_a_place_where_prompts_branch_gets_a_snapshot_across_restarts(tmp_path):
    found = [await reused(HYBRID, tmp_path, text(700) + letter * 200) for letter in "XYZ"]
    assert found == [[0], [0], [640]]


@both
@pytest.mark.parametrize("restarts", [False, True])
async def test_a_growing_conversation_writes_only_what_is_new(tmp_path, model, restarts, monkeypatch):
    written, write = [], PrefixFolder.write
    monkeypatch.setattr(PrefixFolder, "write", lambda *given: (written.append(given[1]), write(*given)))
    turns = [chat("Begin.")]
    for turn in range(5):
        turns.append([*turns[-1], {"role": "assistant", "content": "Yes."}, *chat(text(200, turn))[1:]])
    for prompts in [[each] for each in turns] if restarts else [turns]:
        *_, last = await answers(dummy(model, tmp_path), *prompts)
    length = last.usage.prompt_tokens
    assert len(written) == len(set(written))
    assert len(stored(tmp_path, "*.block")) == length // 128
    assert [path.suffix for path in stored(tmp_path, "*.[st]*")] == [".state", ".turn"] * (model == HYBRID)
    assert (await reused(model, tmp_path, turns[-1]))[0] >= length - (1 if model == HYBRID else 128)


@pytest.mark.parametrize(("model", "kept"), [(DENSE, 896), (HYBRID, 899)])
async def test_a_prefix_that_memory_has_evicted_comes_back(tmp_path, model, kept):
    small = {"engine_options": {"kv_tokens": "1000"}, "max_context": 1000}
    assert await reused(model, tmp_path, text(900), text(900, 1), text(900), **small) == [0, 0, kept]


@both
async def test_only_what_memory_lacks_is_read(tmp_path, model, monkeypatch):
    await reused(model, tmp_path, chat("A" * 600))
    ends, read = [], PrefixFolder.read
    monkeypatch.setattr(PrefixFolder, "read", lambda self, entry: (ends.append(entry.end), read(self, entry))[1])
    assert (await reused(model, tmp_path, chat("B"), chat("A" * 600)))[1] >= 1280
    assert len(ends) == len(set(ends)) > 9


@both
async def test_many_answers_to_a_prompt_cost_one_restore(tmp_path, model, caplog):
    params = replace(SAMPLED, n=4)
    async with dummy(model, tmp_path) as llm:
        (cold,) = await llm.generate(text(1000), params)
    caplog.set_level("INFO")
    async with dummy(model, tmp_path) as llm:
        (warm,) = await llm.generate(text(1000), params)
    assert warm.choices == cold.choices
    assert caplog.text.count("Restored a prefix") == 1


async def test_positions_that_are_to_be_scored_are_computed(tmp_path):
    scores = []
    for _ in range(2):
        async with dummy(DENSE, tmp_path) as llm:
            scores += await llm.score(text(700))
    assert scores[0] == scores[1]


async def test_what_a_cancelled_prompt_had_computed_is_kept(tmp_path):
    async with dummy(DENSE, tmp_path, engine_options={"prefill_chunk": "128"}) as llm:
        with await llm.submit([text(20_000)], SAMPLED):
            await until(lambda: llm.status()["stages"][0]["steps"] > 5)
    assert await reused(DENSE, tmp_path, text(20_000)[:700]) == [640]


@both
async def test_a_slow_disk_holds_up_no_answer_and_little_memory_and_a_close_waits_for_it(tmp_path, model, monkeypatch):
    go, write = threading.Event(), PrefixFolder.write
    monkeypatch.setattr(PrefixFolder, "write", lambda *given: (go.wait(), write(*given)))
    monkeypatch.setattr(driver, "_WRITE_BYTES", 10_000)  # a block has 8,192
    exported, read = [], StatefulEngine.read_cache
    monkeypatch.setattr(StatefulEngine, "read_cache", lambda *given: (exported.append(given[2]), read(*given))[1])
    async with dummy(model, tmp_path) as llm:
        try:
            await llm.generate(text(2000), SAMPLED)
            await llm.generate("A short one", SAMPLED)
            assert (len(exported), stored(tmp_path)) == (2, [])
        finally:
            asyncio.get_running_loop().call_soon(go.set)
    assert (await reused(model, tmp_path, text(2000)))[0] >= 1920


async def test_answers_stream_while_a_restore_waits_for_the_disk(tmp_path, monkeypatch):
    await reused(DENSE, tmp_path, text(1000))
    reading, go, read = threading.Event(), threading.Event(), PrefixFolder.read
    monkeypatch.setattr(PrefixFolder, "read", lambda *given: (reading.set(), go.wait(), read(*given))[2])
    async with Stateful(prefix_cache_dir=tmp_path) as llm:
        try:
            with await llm.submit([text(1000)], SAMPLED):  # and it is cancelled in the middle
                await until(reading.is_set)
                await llm.generate("A short one", SAMPLED)
        finally:
            go.set()
        (result,) = await llm.generate(text(1000), SAMPLED)
        assert (result.usage.cached_tokens, len(llm.engines[0].caches)) == (896, 2)


async def test_the_least_recently_used_prefix_goes_first_and_from_its_end(tmp_path):
    a, b, c = (text(1025, seed) for seed in range(3))
    size = {"prefix_cache_size": "170KB"}  # for 20 blocks
    await reused(DENSE, tmp_path, a, b, a, c, **size)
    assert sum(path.stat().st_size for path in stored(tmp_path)) <= 170_000
    first, second, third = await reused(DENSE, tmp_path, a, b, c)
    assert first == third == 1024
    assert 0 < second <= 512


async def test_only_its_owner_can_read_it_and_other_files_are_left_alone(tmp_path):
    (own := tmp_path / SUBFOLDER).mkdir(0o755)
    others = [tmp_path / f"{'0' * 32}-128.block", own / "notes.block", own / "notes.partial"]
    for path in others:
        path.write_bytes(bytes(100_000))
    await reused(DENSE, tmp_path, text(600), text(600, 1), prefix_cache_size=40_000)
    assert all(path.exists() for path in others)
    assert stat.S_IMODE(own.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in stored(tmp_path, "*-*")} == {0o600}


async def test_a_running_model_sees_what_another_has_saved(tmp_path):
    async with dummy(HYBRID, tmp_path) as first:
        await reused(HYBRID, tmp_path, text(1000))
        assert (await first.generate(text(1000), SAMPLED))[0].usage.cached_tokens == 999


@both
@pytest.mark.parametrize("seed", range(2))
async def test_answers_are_right_in_a_crowd_with_little_room(tmp_path, model, seed, monkeypatch):
    """The dummy raises if it is made to hold more than its limits, and its every token depends on all its cache."""
    draw = random.Random(seed)
    monkeypatch.setattr(driver, "_READ_BYTES", 10_000)
    own = {"kv_tokens": "1900", "shared_blocks": draw.choice(["16", "48"]), "spare_sequences": draw.choice("029")}
    own |= {"states": draw.choice("49")} if model == HYBRID else {}
    prompts = [chat(text(draw.choice([1, 200]), seed), text(draw.choice([600, 700]), seed % 3)) for seed in range(12)]
    params = replace(SAMPLED, max_tokens=90)
    async with dummy(model, None) as llm:
        expected = [each.tokens for each in await llm.generate(prompts, params)]

    async def ask(llm, index):
        for _ in range(draw.randrange(30)):
            await asyncio.sleep(0)
        with await llm.submit([prompts[index]], params) as generation:
            if draw.random() < 0.3:
                return await asyncio.sleep(draw.random() / 20, 0)
            (result,) = await generation.results()
        assert result.tokens == expected[index]
        return result.usage.cached_tokens

    for _ in range(2):
        async with dummy(model, tmp_path, engine_options=own, max_context=1200, split=[[8], [3, 5]][seed % 2]) as llm:
            found = await asyncio.gather(*(ask(llm, index) for index in draw.choices(range(12), k=16)))
            assert llm.status()["cache"]["running_tokens"] == 0
    assert max(found) >= 512


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peers": ["127.0.0.1:1"]}, "--prefix-cache-dir does not work in a cluster"),
        ({"random_weights": True}, "needs real weights"),
        ({"prefix_cache_size": 0}, "a size above 0"),
        ({"prefix_cache_size": "lots"}, "not an amount"),
        ({"prefix_cache_size": 1.5}, "prefix_cache_size must be"),
        ({"prefix_cache_dir": ""}, "needs a folder"),
        ({"prefix_cache_dir": None, "prefix_cache_size": 1}, "Name its folder"),
        ({"prefix_cache_dir": __file__}, "Cannot keep the prefix cache in"),
        ({"model": "dummy"}, "The dummy engine cannot export its cache"),
    ],
)
async def test_what_cannot_work_is_refused_at_the_start(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        await AsyncLLM(**{"model": DENSE, "engine": "dummy", "prefix_cache_dir": tmp_path} | options).start()
