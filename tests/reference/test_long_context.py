"""LongRoPE: the original context by default, and the long factors when `max_context` asks for more."""

from contextlib import AsyncExitStack

import pytest

from infercore import LLM, AsyncLLM, ConfigError, SamplingParams
from infercore.llm.draft_model import load_draft
from infercore.llm.options import Options
from infercore.llm.placement import place
from tests.support.cluster import Cluster
from tests.support.families import CASES, save_random
from tests.support.reference import assert_matches, greedy

pytestmark = pytest.mark.slow

EXACT = {"engine": "native", "dtype": "float32", "threads": 1}
PARAMS = SamplingParams(max_tokens=4, temperature=0, logprobs=0, ignore_eos=True)
SHORT, LONG = list(range(10, 210)), [10 + 7 * i % 240 for i in range(900)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = CASES["phi3 long context"] | {"original_max_position_embeddings": 768, "sliding_window": None}
    save_random(folder := tmp_path_factory.mktemp("model"), config)
    return folder


def test_by_default_it_has_the_original_context_and_says_what_it_could_have(model, caplog):
    with caplog.at_level("INFO"), LLM(model, **EXACT) as llm:
        assert llm.context_length == 768
        assert_matches(llm.generate(SHORT, PARAMS)[0], greedy(model, [SHORT], PARAMS.max_tokens)[0])
    assert "--max-context can raise it to 2048" in caplog.text


def test_more_than_the_long_context_is_refused(model):
    with pytest.raises(ConfigError, match="has a context of 2048"):
        LLM(model, max_context=2049, **EXACT)


async def test_a_node_uses_the_long_factors_too(model):
    with Cluster() as cluster:
        node = cluster.node("a", "--engine", "native", "--threads", 1)
        async with AsyncLLM(model, max_context=1024, peers=[node.address], split=[2, 2], **EXACT) as llm:
            (result,) = await llm.generate(LONG, PARAMS)
    assert_matches(result, greedy(model, [LONG], PARAMS.max_tokens)[0])


def test_a_prefix_on_disk_serves_only_the_factors_that_it_was_computed_with(model, tmp_path):
    cached = []
    for context in (768, 1024, 2048):
        with LLM(model, max_context=context, prefix_cache_dir=tmp_path, **EXACT) as llm:
            cached.append(llm.generate(LONG[:700], PARAMS)[0].usage.cached_tokens)
    assert cached[:2] == [0, 0]
    assert cached[2] >= 512


async def test_a_draft_model_has_the_long_context_too(model):
    options = Options(max_context=1024, draft_model=model, **EXACT)
    async with AsyncExitStack() as resources:
        draft = await load_draft(place(str(model), options), options, resources)
    assert draft.speculation.model_reach == 1024
