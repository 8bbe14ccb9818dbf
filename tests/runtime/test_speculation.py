import asyncio
from itertools import islice, repeat

import pytest
from safetensors.numpy import load_file, save_file

from infercore import LLM, AsyncLLM, ConfigError, SamplingParams
from infercore.runtime.speculation.lookup import Lookup
from infercore.runtime.speculation.policy import Load, best_length
from infercore_dummy import StatefulEngine
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import Stateful

TEXT = "The quick brown fox jumps over the lazy dog, and runs far away."
MIXED = [SamplingParams(max_tokens=40, temperature=i % 2, seed=i, logprobs=2, ignore_eos=True) for i in range(4)]


def test_the_longest_match_is_followed_and_a_loop_is_unrolled():
    assert Lookup(list(b"xab1 yab2 zab3 yab")).draft(3) == list(b"2 z")
    assert Lookup(list(b"abcabc")).draft(7) == list(b"abcabca")
    assert list(Lookup(list(b"abcd")).chances()) == []


def test_drafts_that_keep_failing_are_no_longer_trusted_even_if_none_was_sent():
    lookup = Lookup(tokens := list(b"ab0ab"))
    first = next(lookup.chances())
    for other in range(1000, 1030):
        tokens += [other, *b"ab"]
    assert next(islice(lookup.chances(), 1)) < first / 10


def test_drafts_are_shorter_when_they_fail_more_cost_more_or_the_step_is_fuller():
    def length(chance=0.8, rows=1, cost=0.06, making=0, most=99):
        return best_length(repeat(chance), Load(rows, rows, cost), most, making)[0]

    assert length(chance=0.99) == 15 > length() > length(chance=0.3) > length(chance=0.05) == 0
    assert length() > length(rows=8) > length(rows=256) == 0
    assert length() > max(length(cost=0.3), length(making=0.3))
    assert length(most=2) == 2


class Counting(StatefulEngine):
    steps = 0

    def forward(self, batch, wanted):
        self.steps += 1
        return super().forward(batch, wanted)


@pytest.mark.parametrize("split", [[8], [3, 5]])
async def test_a_copied_text_takes_few_steps_and_ends_where_it_would(split):
    steps = {}
    for speculate in (False, True):
        async with Stateful(Counting, reply=TEXT, split=split, speculate=speculate) as llm:
            (whole,) = await llm.generate(TEXT + TEXT)
            steps[speculate] = llm.engines[0].steps
            endings = [{"stop": "lazy"}, {"max_tokens": 33}, {"stop_token_ids": [ord(",")], "logprobs": 0}]
            stopped, cut, ended = await llm.generate([TEXT] * 3, [SamplingParams(**each) for each in endings])
        assert (whole.text, cut.text, ended.text) == (TEXT, TEXT[:33], TEXT.partition(",")[0])
        assert (stopped.text, stopped.usage.completion_tokens) == (TEXT[:35], 39)
        assert (len(ended.logprobs), ended.choices[0].end_logprob.token) == (len(ended.text), ord(","))
    assert steps[True] < steps[False] / 4


@pytest.mark.parametrize("engine", ["native", "onnx"])
def test_lookup_changes_no_token_greedy_or_seeded(tiny_llama, engine):
    options, prompts = {"engine": engine, "dtype": "float32", "threads": 1}, ["ab" * 20 + str(i) for i in range(4)]
    params = [
        SamplingParams(max_tokens=200, temperature=i * 0.2, seed=i, logprobs=1, ignore_eos=True) for i in range(4)
    ]
    with LLM(tiny_llama, **options, speculate=False) as plain, LLM(tiny_llama, **options, split=[1, 3]) as eager:
        for prompt, own in zip(prompts, params, strict=True):
            (expected,), (result,) = plain.generate(prompt, own), eager.generate(prompt, own)
            assert result.tokens == expected.tokens
            scores = [[each.logprob for each in one.logprobs] for one in (result, expected)]
            assert scores[0] == pytest.approx(scores[1], abs=1e-3)
        status = eager._llm.status()
    assert 0 < status["accepted_tokens"] < status["drafted_tokens"]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A model whose later layers do little, and its first layer alone, which is a fair guide to it."""
    small, large = (write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=n) for n in (1, 12))
    tensors = load_file(large / "model.safetensors")
    for name in tensors:
        if name.endswith(("o_proj.weight", "down_proj.weight")) and ".0." not in name:
            tensors[name] *= 0.02
    save_file(tensors, large / "model.safetensors")
    return small, large


async def test_a_draft_model_changes_no_token_through_forks_preemption_and_its_own_failure(deep, caplog):
    small, large = deep
    options, prompts = {"engine": "native", "dtype": "float32", "threads": 1}, [TEXT * 5 + str(i) for i in range(4)]
    async with AsyncLLM(large, **options, speculate=False) as plain:
        expected = [result.tokens for result in await plain.generate(prompts, MIXED)]
    async with AsyncLLM(large, **options, draft_model=small, split=[5, 7], max_sequences=3) as llm:
        for _ in range(2):
            assert [result.tokens for result in await llm.generate(prompts, MIXED)] == expected
        assert llm.status()["accepted_tokens"] > 8 * 40 / 2
        assert "draft model failed" not in caplog.text
        (driver,) = llm._loaded.fleet.drivers
        answering = asyncio.create_task(llm.generate(prompts, MIXED))
        driver._draft_model._stage.engine.forward = lambda *_: 1 / 0
        assert [result.tokens for result in await answering] == expected
    assert caplog.text.count("draft model failed") == caplog.text.count("no longer used") == 1


async def test_a_pause_while_the_draft_model_works_loses_nothing_and_blames_nobody(deep, caplog):
    small, large = deep
    async with AsyncLLM(large, engine="native", dtype="float32", threads=1, draft_model=small) as llm:
        (expected,) = await llm.generate(TEXT, MIXED[1])
        (driver,) = llm._loaded.fleet.drivers
        engine, entered = driver._draft_model._stage.engine, asyncio.Event()

        async def stall(batch):
            del engine.step
            entered.set()
            await asyncio.Future()

        engine.step = stall
        answering = asyncio.create_task(llm.generate(TEXT, MIXED[1]))
        await entered.wait()
        flights, steps = set(driver._flights), driver._pipeline.steps
        driver.pause()
        await asyncio.wait(flights)
        assert driver._pipeline.steps == steps
        driver.resume(driver._pipeline, driver.limits)
        assert (await answering)[0].tokens == expected.tokens
    assert "draft model failed" not in caplog.text


def test_a_draft_model_that_cannot_help_is_refused(deep, tmp_path):
    with pytest.raises(ConfigError, match="turned off"):
        LLM(deep[1], draft_model=deep[0], speculate=False)
    with pytest.raises(ConfigError, match="their tokens differ"):
        LLM(deep[1], engine="native", draft_model=write_checkpoint(tmp_path, vocab_size=257))
