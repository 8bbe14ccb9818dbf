"""Beam search in the runtime. Its sequences are checked in tests/reference."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from infercore import RequestError, SamplingParams, TokenLogprob
from infercore.sampling import BeamSearch
from tests.support.cluster import Cluster, complete
from tests.support.engines import Stateful, until
from tests.support.processes import wait_until

PARAMS = SamplingParams(beam_width=4, n=4, max_tokens=20, ignore_eos=True, logprobs=0)
SCORES = SamplingParams(max_tokens=0, prompt_logprobs=0)


@pytest.mark.parametrize(("rate", "expected"), [(0, [(1, 3), (1, 4)]), (1, [(1, 3), (2, 3)])])
def test_the_diversity_rate_prefers_another_beams_best_to_one_beams_second(rate, expected):
    search = BeamSearch(2, 2, diversity_rate=rate)
    for following in ([(1, -1.0), (2, -1.5)], [(3, -1.0), (4, -1.1)]):
        candidates = search.extend([TokenLogprob(*each) for each in following] for _ in search.live)
        search.advance(candidates, [False] * len(candidates))
    assert [tuple(step.token for step in beam.steps()) for beam in search.finished] == expected


async def test_each_beam_computes_one_position_a_step_and_has_the_scores_of_its_text():
    positions = []

    async with Stateful() as llm:
        forward = llm.engines[0].forward
        llm.engines[0].forward = lambda batch, wanted: positions.append(len(batch.tokens)) or forward(batch, wanted)
        (result,) = await llm.generate("x" * 100, PARAMS)
        assert sum(positions) == 100 + 4 * 19
        totals = [sum(each.logprob for each in choice.logprobs) for choice in result.choices]
        assert totals == sorted(totals, reverse=True)
        for choice in result.choices:
            (scored,) = await llm.generate([*result.prompt_tokens, *choice.tokens], SCORES)
            assert scored.prompt_logprobs[-20:] == choice.logprobs


async def test_a_stop_string_ends_a_beam_and_is_no_part_of_it():
    async with Stateful() as llm:
        stop = (await llm.generate("a", PARAMS))[0].text[1:3]
        (result,) = await llm.generate("a", replace(PARAMS, stop=[stop], length_penalty=0))
        assert result.finish_reason == "stop"
        assert not any(stop in choice.text for choice in result.choices)


async def test_a_cancelled_search_stops():
    async with Stateful(delay=0.001) as llm:
        generation = await llm.submit(["a"], replace(PARAMS, max_tokens=2000))
        await until(lambda: llm.status()["running"] + llm.status()["waiting"] > 1)
        generation.cancel()
        await until(lambda: llm.status()["running"] + llm.status()["waiting"] == 0)


@pytest.mark.parametrize(
    ("controls", "name"),
    [({"n": 5}, "n"), ({"regex": "a+"}, "regex"), ({"beam_width": 1, "length_penalty": 2}, "length_penalty")],
)
async def test_what_it_cannot_honour_is_refused(controls, name):
    async with Stateful() as llm:
        with pytest.raises(RequestError) as raised:
            await llm.generate("a", replace(PARAMS, **controls))
    assert raised.value.param == name


@pytest.mark.slow
def test_a_search_finishes_the_same_when_a_node_dies():
    body = {"prompt": "a", "beam_width": 3, "max_tokens": 200, "ignore_eos": True}
    with Cluster() as cluster, ThreadPoolExecutor() as pool:
        server, (node,) = cluster.dummies("4,4")
        searching = pool.submit(complete, server, body)
        wait_until(lambda: server.cluster()["cache"]["running_tokens"] > 20)
        node.kill()
        assert searching.result() == complete(server, body)
        assert server.cluster()["recoveries"] == 1
