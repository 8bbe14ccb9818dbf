"""What every tuned engine does, on the stateful dummy, ONNX, and both of torch's paths."""

import numpy as np
import pytest

from infercore import Batch, EngineError, Fork, Row, Shard
from infercore.plugins import Registry
from infercore.sampling import NumpySampler, Steering
from tests.support.engines import engine_config

TOKENS = np.arange(40, 60)


@pytest.fixture(params=["dummy", "onnx", "torch", "torch paged"])
async def make(request, tiny_llama, tmp_path, device):
    """Makes an engine and its shard, for a fraction of the layers."""
    folder, layers = (None, 8) if request.param == "dummy" else (tiny_llama, 4)
    config = engine_config(folder, tmp_path, quantize="none", device=device if "torch" in request.param else None)
    if request.param == "torch paged":
        from tests.support.paged import create_paged as create
    else:
        create = Registry.installed().engine(request.param).create
    engines = []

    def make(start=0.0, end=1.0):
        engines.append(create(config))
        return engines[-1], Shard("m", int(start * layers), int(end * layers) - 1, layers)

    yield make
    for engine in engines:
        await engine.close()


async def step(engine, shard, *rows, **changes):
    """Run (id, start, tokens) rows, and return the five likeliest tokens after each, with log-probabilities."""
    tokens = np.array([token for _, _, own in rows for token in own], np.int64)
    rows = tuple(Row(name, start, len(own), NumpySampler(), logprobs=5) for name, start, own in rows)
    return [np.array(out.logprobs[0].top) for out in (await engine.step(Batch(shard, rows, tokens, **changes))).outputs]


def same(expected):
    return pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
async def test_the_four_methods_agree_with_step_whole_split_and_token_by_token(make):
    (whole, shard), (first, front), (second, back) = make(), make(0, 0.5), make(0.5, 1)
    logits = await whole.infer_tensor("a", shard, TOKENS[None])
    pieces = [
        await second.infer_tensor("a", back, await first.infer_tensor("a", front, piece[None]))
        for piece in np.split(TOKENS, [7, 8, 9])
    ]
    assert np.concatenate(pieces, axis=1) == same(logits)
    assert await whole.sample(logits) == (await step(whole, shard, ("b", 0, TOKENS)))[0][0, 0]
    assert await whole.decode(shard, await whole.encode(shard, "héllo")) == "héllo"


async def test_a_ragged_batch_equals_its_rows_alone(make):
    engine, shard = make()
    texts = {"a": TOKENS[:9], "b": TOKENS[3:], "c": TOKENS[::-1], "d": TOKENS[:1]}
    alone = [(await step(engine, shard, ("x", 0, tokens)))[0] for tokens in texts.values()]
    await step(engine, shard, ("a", 0, texts["a"][:-1]), ("b", 0, texts["b"][:4]), releases=("x",))
    rows = [(name, start, texts[name][start:]) for name, start in zip(texts, (8, 4, 0, 0), strict=True)]
    assert np.array(await step(engine, shard, *rows)) == same(np.array(alone))


async def test_a_sequence_that_sits_out_a_step_is_untouched(make):
    engine, shard = make()
    expected = await step(engine, shard, ("a", 0, TOKENS), ("b", 0, TOKENS[::-1]), ("c", 0, TOKENS[5:]))
    await step(engine, shard, ("a", 20, [1]), ("c", 15, [2]))
    assert (await step(engine, shard, ("b", 19, TOKENS[:1])))[0] == same(expected[1])


@pytest.mark.parametrize("releases", [(), ("a",)])
async def test_a_fork_and_a_rewind_equal_a_cold_run(make, releases):
    engine, shard = make()
    (cold,) = await step(engine, shard, ("cold", 0, [*TOKENS[:10], 7, 8]))
    await step(engine, shard, ("a", 0, TOKENS))
    forks = Fork("a", "b", 10), Fork("a", "c", 15)
    forked, rewound = await step(engine, shard, ("b", 10, [7, 8]), ("c", 10, [7, 8]), forks=forks, releases=releases)
    assert forked == same(cold)
    assert rewound == same(cold)


async def test_a_lost_cache_fails_loudly(make):
    engine, shard = make()
    await step(engine, shard, ("a", 0, TOKENS))
    with pytest.raises(EngineError, match="20 cached positions, but 21"):
        await step(engine, shard, forks=(Fork("a", "b", 21),))
    await engine.release("a")
    with pytest.raises(EngineError, match="0 cached positions, but 20"):
        await step(engine, shard, ("a", 20, [1]))


async def test_misuse_is_an_error(make):
    engine, shard = make()
    with pytest.raises(EngineError, match="context of 64"):
        await step(engine, shard, ("a", 0, [1] * 65))
    with pytest.raises(EngineError, match=r"ids \(1, T\)"):
        await engine.infer_tensor("a", shard, TOKENS)
    with pytest.raises(EngineError, match="Make another"):
        await engine.load(Shard("m", 0, 0, shard.n_layers))


@pytest.mark.parametrize("make", ["dummy"], indirect=True)
async def test_the_next_rows_are_known_only_if_every_row_samples_without_steering(make):
    engine, shard = make()
    plain, steered = Row("a", 3, 2, NumpySampler(position=5)), Row("b", 0, 1, NumpySampler(steering=Steering()))
    assert engine.next_rows(Batch(shard, (plain,), TOKENS[:2])) == (Row("a", 5, 1, NumpySampler(position=6)),)
    assert engine.next_rows(Batch(shard, (plain, steered), TOKENS[:3])) == ()
