"""The CUDA path gives the plain path's answers."""

import asyncio
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from infercore import LLM, AsyncLLM, Batch, EngineConfig, EngineError, Fork, Row, SamplerSettings, SamplingParams, Shard
from infercore.llm import draft_model
from infercore.sampling import NumpySampler
from infercore_torch import devices
from infercore_torch.paged.answers import Answers
from infercore_torch.paged.engine import PagedEngine
from infercore_torch.paged.passes import Passes
from tests.support.engines import engine_config
from tests.support.paged import create_paged, paged_registry

GREEDY = SamplingParams(max_tokens=20, ignore_eos=True)
SEEDED = SamplingParams(max_tokens=20, seed=3, top_p=0.9, top_k=40, logprobs=2, ignore_eos=True)
PENALISED = SamplingParams(max_tokens=20, seed=3, repetition_penalty=1.5, frequency_penalty=1, ignore_eos=True)
PROMPTS = [f"{index % 3} words " * (1 + index * 2) for index in range(7)]
SMALL = {"engine": "torch", "dtype": "float32", "threads": 1, "max_context": 160, "max_sequences": 6}


@pytest.fixture(params=["triton", "experimental"])
def paged(request, device):
    if request.param == "triton":  # whose sampler has no reference
        request.getfixturevalue("kernel_device")
    own = {"device": "cuda" if device == "cuda" else "cpu", "engine_options": {"kernels": request.param}}
    return SMALL | own | {"registry": paged_registry()}


def tokens(llm, prompts, params=GREEDY):
    return [result.tokens for result in llm.generate(prompts, params)]


def plainly(model, prompts, params=GREEDY, **options):
    with LLM(model, **SMALL | {"device": "cpu", "max_sequences": 1} | options) as llm:
        return tokens(llm, prompts, params)


@pytest.fixture
def events(monkeypatch):
    """Each pass that is launched, as its first row's start, and each result that is read."""
    events, run, read = [], Passes.run, Answers.read
    monkeypatch.setattr(Passes, "run", lambda self, rows, *rest: events.append(rows[0].start) or run(self, rows, *rest))
    monkeypatch.setattr(Answers, "read", lambda self: events.append(f"read {self.rows[0].start}") or read(self))
    return events


@pytest.mark.slow
@pytest.mark.parametrize("params", [GREEDY, SEEDED, PENALISED], ids=["greedy", "seeded", "penalised"])
@pytest.mark.parametrize("options", [{}, {"split": [1, 2, 1]}, {"max_sequences": 3}], ids=str)
def test_placement_does_not_change_the_answer(tiny_llama, paged, options, params):
    expected = plainly(tiny_llama, PROMPTS, params)
    with LLM(tiny_llama, **paged | options) as llm:
        assert tokens(llm, PROMPTS, params) == expected
        assert tokens(llm, PROMPTS[::-1], params) == expected[::-1]


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["triton", "experimental"])
@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
def test_the_triton_kernels_give_the_reference_answer(tiny_llama, kernel_device, quantize, kernels):
    prompts, params = [list(range(18)), [5]], SamplingParams(max_tokens=3, seed=1, ignore_eos=True)
    options = {"device": kernel_device, "quantize": quantize, "engine_options": {"kernels": kernels}}
    expected = plainly(tiny_llama, prompts, params, quantize=quantize, registry=paged_registry())
    with LLM(tiny_llama, **SMALL | options) as llm:
        assert tokens(llm, prompts, params) == expected


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
async def test_arrivals_cancellations_and_a_small_cache_change_no_answer(tiny_llama, paged, monkeypatch, seed):
    chance = random.Random(seed)
    requests = [(chance.choice(PROMPTS), chance.choice([GREEDY, SEEDED]), chance.randint(1, 20)) for _ in range(16)]
    expected = {p: dict(zip(PROMPTS, plainly(tiny_llama, PROMPTS, p), strict=True)) for p in (GREEDY, SEEDED)}
    monkeypatch.setattr(EngineConfig, "cache_budget", lambda _, fixed, least, *rest: least * 170 // 160)

    async def client(own):
        for prompt, params, count in own:
            received = []
            with await llm.submit([prompt], params) as generation:
                async for delta in generation:
                    if len(received := [*received, *delta.tokens]) == count:
                        break
            assert tuple(received) == expected[params][prompt][:count]

    async with AsyncLLM(tiny_llama, **paged) as llm:
        await asyncio.gather(*(client(requests[first::4]) for first in range(4)))


@pytest.mark.parametrize("penalty", [1, 1.5])
def test_the_next_step_is_launched_before_this_one_is_read_and_none_runs_twice(tiny_llama, paged, events, penalty):
    params = [SamplingParams(max_tokens=4, ignore_eos=True, repetition_penalty=each) for each in (1, penalty)]
    with LLM(tiny_llama, **paged) as llm:
        llm.generate([[1, 2, 3], [4, 5, 6]], params)
    assert events == [0, "read 0", 3, 4, "read 3", 5, "read 4", 6, "read 5"]


@pytest.mark.parametrize("params", [GREEDY, SEEDED, PENALISED], ids=["greedy", "seeded", "penalised"])
async def test_drafts_are_checked_in_a_graph_and_change_no_answer(tiny_llama, paged, monkeypatch, params):
    params = replace(params, max_tokens=60, logit_bias={7: 11, 8: 9}, frequency_penalty=params.frequency_penalty / 20)
    prompts = [[7] * 9, [7, 7, 7, 8] * 3]
    expected = plainly(tiny_llama, prompts, params)
    async with AsyncLLM(tiny_llama, **paged) as llm:
        monkeypatch.delattr(Passes, "_ragged")
        assert [result.tokens for result in await llm.generate(prompts, params)] == expected
        status = llm.status()
    assert 0 < status["accepted_tokens"] < status["drafted_tokens"]


def test_an_answer_can_fill_the_context(tiny_llama, paged):
    prompt, params = [[7] * 150], SamplingParams(ignore_eos=True)
    with LLM(tiny_llama, **paged) as llm:
        assert tokens(llm, prompt, params) == plainly(tiny_llama, prompt, params)


def test_decoding_replays_a_graph(tiny_llama, paged, monkeypatch):
    with LLM(tiny_llama, **paged) as llm:
        monkeypatch.delattr(Passes, "_decode")
        assert tokens(llm, PROMPTS[:3]) == plainly(tiny_llama, PROMPTS[:3])


@pytest.mark.parametrize("change", ["token", "seed", "reused id"])
async def test_a_wrong_run_ahead_is_not_used(tiny_llama, paged, tmp_path, change):
    config = engine_config(tiny_llama, tmp_path, device=paged["device"], options=paged["engine_options"])
    engine = create_paged(replace(config, quantize="none"))

    async def step(name, start, ids, seed=1, **changes):
        sampler = NumpySampler(SamplerSettings(temperature=9, seed=seed), start + len(ids))
        rows = (Row(name, start, len(ids), sampler, logprobs=0),)
        (output,) = (await engine.step(Batch(Shard("m", 0, 3, 4), rows, np.array(ids), **changes))).outputs
        return output.tokens[0], output.logprobs[0].logprob

    await step("b", 0, [9, 9, 9])
    await step("a", 0, [1, 2])
    token, _ = await step("a", 2, [3])
    history, seed = [1, 2, 3], 1 + (change == "seed")
    token += change == "token"
    if change == "reused id":
        await engine.release("a")
        history = [9, 9, 9]
    actual = await step("a", 3, [token], seed, forks=(Fork("b", "a", 3),) if change == "reused id" else ())
    assert actual == pytest.approx(await step("cold", 0, [*history, token], seed), abs=1e-4)
    await engine.close()


@pytest.mark.parametrize("has_graphs", [True, False])
def test_the_warm_up_has_each_size_of_step_and_changes_no_answer(tiny_llama, paged, monkeypatch, has_graphs):
    start, decode, ragged, sizes = PagedEngine.start, Passes._decode, Passes._ragged, set()

    def start_as_on_a_gpu(self, shard, *rest):
        if not has_graphs:
            self._recorder, self._graph_sizes = None, []
        capabilities = start(self, shard, *rest)
        self._warm_up(shard)
        return capabilities

    monkeypatch.setattr(PagedEngine, "start", start_as_on_a_gpu)
    monkeypatch.setattr(Passes, "_decode", lambda self, size: sizes.add(size) or decode(self, size))
    monkeypatch.setattr(Passes, "_ragged", lambda self, *rest: sizes.add(len(rest[0])) or ragged(self, *rest))
    with LLM(tiny_llama, **paged, split=[3, 1]) as llm:
        assert {2**power for power in range(12)} <= sizes
        assert tokens(llm, PROMPTS[:3], SEEDED) == plainly(tiny_llama, PROMPTS[:3], SEEDED)


async def test_by_default_attention_is_one_launch_and_by_position_unless_there_is_a_prompt(
    tiny_llama, kernel_device, tmp_path, monkeypatch
):
    options = {"kernels": "triton", "graphs": "off"}
    engine = create_paged(engine_config(tiny_llama, tmp_path, device=kernel_device, quantize="none", options=options))
    await engine.load(shard := Shard("m", 0, 3, 4))
    engine._passes._sizes, forward, launches = [], Passes._forward, []
    monkeypatch.setattr(Passes, "_forward", lambda *given: launches.extend(given[1].tiles.values()) or forward(*given))
    for rows in ((Row("a", 0, 9), Row("b", 0, 1)), (Row("a", 9, 1), Row("b", 1, 30))):
        await engine.step(Batch(shard, rows, np.zeros(sum(row.length for row in rows), np.int64)))
    (step,), (mixed,) = launches
    assert (step.size, len(step.spans)) == (1, 10)
    assert mixed.size > 1
    await engine.close()


def test_a_draft_model_leaves_the_device_to_the_served_model(tiny_llama, paged, monkeypatch):
    monkeypatch.setattr(devices, "free_memory", lambda *_: 2**30)
    monkeypatch.setattr(devices, "probe_bandwidth", lambda *_: 1e9)
    monkeypatch.setattr(draft_model, "_TOKENS_ON_A_DEVICE", 300)
    with LLM(tiny_llama, **paged | {"max_context": 320}, draft_model=tiny_llama) as llm:
        assert tokens(llm, PROMPTS[:1]) == plainly(tiny_llama, PROMPTS[:1])
        (driver,) = llm._llm._loaded.fleet.drivers
        draft = driver._draft_model
        assert draft._stage.capabilities.kv_tokens == draft.speculation.model_reach == 300 < driver.limits.kv_tokens
        assert driver.limits.context_cost > 0


def test_a_failed_capture_names_the_way_around_it(tiny_llama, paged, monkeypatch):
    monkeypatch.setattr(Passes, "_decode", lambda *_: 1 / 0)
    with pytest.raises(EngineError, match=r"division by zero.*graphs=off"):
        LLM(tiny_llama, **paged)


def test_no_memory_to_run_ahead_fails_nothing(tiny_llama, paged, monkeypatch):
    run = Passes.run

    def refuse_run_ahead(self, rows, ids, *rest):
        if isinstance(ids, torch.Tensor):
            raise torch.OutOfMemoryError
        return run(self, rows, ids, *rest)

    monkeypatch.setattr(Passes, "run", refuse_run_ahead)
    with LLM(tiny_llama, **paged) as llm:
        assert tokens(llm, PROMPTS[:2]) == plainly(tiny_llama, PROMPTS[:2])


def test_running_out_of_memory_fails_that_request_and_frees_its_pages(tiny_llama, paged, monkeypatch):
    engines, start = [], PagedEngine.start
    monkeypatch.setattr(PagedEngine, "start", lambda self, *rest: engines.append(self) or start(self, *rest))
    with LLM(tiny_llama, **paged) as llm:
        pages = engines[0]._cache.pools[0].pages
        free = pages.free
        with monkeypatch.context() as patch:  # a real failure of this device's allocator
            patch.setattr(Passes, "_forward", lambda *_: torch.empty(2**48, device=paged["device"]))
            with pytest.raises(EngineError, match=r"ran out.*--memory"):
                llm.generate(PROMPTS[6])
        llm.generate([[1]], SamplingParams(max_tokens=1))
        assert pages.free == free - 1
        assert tokens(llm, PROMPTS[6:]) == plainly(tiny_llama, PROMPTS[6:])
