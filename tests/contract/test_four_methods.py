"""An engine with only the four methods, as a third party would first write one."""

import asyncio

import numpy as np
import pytest

from infercore import LLM, Batch, EngineError, EngineSpec, Fork, InferenceEngine, ModelInfo, Row, SamplingParams, Shard
from tests.support.checkpoints import BOS
from tests.support.engines import registry_of

WHOLE = Shard("sums", 0, 1, 2)


class Sums(InferenceEngine):
    """Each layer is a running sum, and the likeliest token is the last sum modulo 100."""

    def __init__(self, config=None):
        self.sums = {}

    async def encode(self, shard, prompt):
        return np.array([BOS if word == "<s>" else len(word) for word in prompt.split()])

    async def infer_tensor(self, request_id, shard, input_data):
        x = input_data[..., None] if shard.is_first_layer() else input_data
        for layer in shard.layers:
            x = np.cumsum(x, axis=1) + self.sums.setdefault(request_id, {}).get(layer, 0)
            self.sums[request_id][layer] = x[0, -1, 0]
        return -np.abs(np.arange(100.0) - x % 100) if shard.is_last_layer() else x

    async def sample(self, x, sampler=None):
        return x[:, -1].argmax(-1) if sampler is None else sampler.sample(x)

    async def decode(self, shard, tokens):
        return "".join(f" {token}" for token in tokens)

    async def release(self, request_id):
        del self.sums[request_id]


def load(engine_class=Sums, **options):
    spec = EngineSpec("sums", engine_class, models={"sums": ModelInfo(n_layers=2, context_length=64, vocab_size=100)})
    return LLM(registry=registry_of(spec), **options)


@pytest.mark.parametrize("split", [None, [1, 1]])
def test_it_generates_whole_or_split_and_batched(split):
    with load(split=split) as llm:
        first, second = llm.generate(["a bb", "ccc"], SamplingParams(max_tokens=3))
    assert (first.text, second.text) == (" 4 11 29", " 3 9 24")


def test_it_samples_scores_and_chats():
    params = SamplingParams(max_tokens=8, seed=1, logprobs=1, prompt_logprobs=0)
    with load() as llm:
        (one,), (again,) = llm.generate("a bb", params), llm.generate("a bb", params)
        chat = llm.chat([{"role": "user", "content": "hi"}], SamplingParams(max_tokens=1))
    assert one.tokens == again.tokens
    assert one.logprobs[0].top[0][0] == 4
    assert one.prompt_logprobs[0].logprob == pytest.approx(-1 - np.log(np.exp(-np.abs(np.arange(100) - 1)).sum()))
    assert chat.prompt_tokens == (len("user:"), len("hi"), len("assistant:"))


def test_on_a_checkpoint_its_own_encode_is_used_with_one_bos(tiny_llama):
    with load(model=tiny_llama) as llm:
        (result,) = llm.generate("<s> <s> abc", SamplingParams(max_tokens=1))
    assert result.prompt_tokens == (BOS, 3)


async def test_a_release_reaches_the_engine_once():
    engine = Sums()
    await engine.step(Batch(WHOLE, (Row("a", 0, 1),), np.array([1])))
    await engine.step(Batch(WHOLE, (), np.array([]), releases=("a", "a", "unknown")))
    assert engine.sums == {}


@pytest.mark.parametrize("start", [0, 3])
async def test_a_row_that_does_not_continue_the_cache_is_an_error(start):
    engine = Sums()
    await engine.step(Batch(WHOLE, (Row("a", 0, 2),), np.array([1, 2])))
    with pytest.raises(EngineError, match="2 cached positions"):
        await engine.step(Batch(WHOLE, (Row("a", start, 1),), np.array([1])))


async def test_a_fork_is_an_error():
    with pytest.raises(EngineError, match="fork"):
        await Sums().step(Batch(WHOLE, (), np.array([]), forks=(Fork("a", "b", 1),)))


def test_logits_of_the_wrong_shape_are_an_error_and_not_a_token():
    class Flat(Sums):
        async def infer_tensor(self, *arguments):
            return (await super().infer_tensor(*arguments))[:, -1]

    with load(Flat) as llm, pytest.raises(EngineError, match=r"shape \(1, 100\), where \(1, 2, "):
        llm.generate("a b")


def test_a_call_that_is_cancelled_inside_the_engine_fails_only_its_request():
    class Cancelled(Sums):
        async def infer_tensor(self, request_id, shard, input_data):
            logits = await super().infer_tensor(request_id, shard, input_data)
            if input_data[0, 0] == 5:
                raise asyncio.CancelledError
            return logits

    with load(Cancelled, max_sequences=1) as llm:
        with pytest.raises(EngineError, match="CancelledError"):
            llm.generate([5])
        assert llm.generate("ccc", SamplingParams(max_tokens=1))[0].text == " 3"


def test_a_load_that_returns_nothing_is_named():
    class Silent(Sums):
        async def load(self, shard):
            pass

    with pytest.raises(EngineError, match="must return Capabilities"):
        load(Silent)
