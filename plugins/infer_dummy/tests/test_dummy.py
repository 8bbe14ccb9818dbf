import numpy as np
import pytest

from infercore import LLM, RequestError, SamplingParams, Shard
from infercore_dummy import DummyEngine
from tests.support.engines import Stateful


@pytest.mark.parametrize("split", [None, [4, 4], [1, 6, 1], [1] * 8])
def test_every_prompt_and_split_counts_from_two_to_ten(split):
    with LLM(engine="dummy", split=split) as llm:
        for result in llm.generate(["anything", [{"role": "user", "content": "else"}]]):
            assert (result.tokens, result.text, result.finish_reason) == (tuple(range(2, 11)), "dummy" * 9, "stop")


async def test_the_four_methods_alone_give_the_same():
    engine, first, last = DummyEngine(), Shard("dummy", 0, 3, 8), Shard("dummy", 4, 7, 8)
    tokens = (await engine.encode(first, "hi")).tolist()
    while tokens[-1] != 69:
        hidden = await engine.infer_tensor("r", first, np.array([tokens[-1:]]))
        tokens += (await engine.sample(await engine.infer_tensor("r", last, hidden))).tolist()
    assert tokens == [*range(1, 11), 69]
    assert {name for name in vars(DummyEngine) if name[0] != "_"} == {"encode", "infer_tensor", "sample", "decode"}


def test_log_probabilities_are_refused_and_not_made_up():
    with LLM(engine="dummy") as llm, pytest.raises(RequestError, match="no logits or log-probabilities"):
        llm.generate("hi", SamplingParams(logprobs=0))


async def test_the_stateful_model_depends_on_every_token():
    prompts = ["aaaaaaaa", *("a" * i + "b" + "a" * (7 - i) for i in range(8))]
    async with Stateful() as llm:
        assert len({result.text for result in await llm.generate(prompts, SamplingParams(max_tokens=10))}) == 9


async def test_the_stateful_model_depends_on_every_layer():
    async def logits(skipped):
        x = np.array([[1, 2, 3]])
        async with Stateful(split=[1] * 8) as llm:
            for layer, engine in enumerate(llm.engines):
                if layer != skipped:
                    x = await engine.infer_tensor("r", Shard("dummy-stateful", layer, layer, 8), x)
        return x.tobytes()

    assert len({await logits(skipped) for skipped in (None, *range(1, 7))}) == 7
