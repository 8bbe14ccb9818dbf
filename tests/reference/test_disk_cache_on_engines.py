"""A prefix that a real engine restores from disk gives the answer of a cold run."""

import signal
from functools import partial
from itertools import product

import pytest

from infercore import AsyncLLM, ConfigError
from infercore.testing.checkpoint import WINDOWED, write_checkpoint, write_hybrid
from tests.support.disk import answers, chat, complaints, stored, text
from tests.support.paged import paged_options
from tests.support.processes import infercore, serving
from tests.support.reference import TOLERANCE

pytestmark = pytest.mark.slow

EXACT = {"dtype": "float32", "device": "cpu", "threads": 1, "max_context": 1024, "max_sequences": 2}
WRITERS = {
    "dense": write_checkpoint,
    "window": partial(write_checkpoint, **WINDOWED),
    "unfilled window": partial(write_checkpoint, model_type="mistral", sliding_window=1000),
    "hybrid": write_hybrid,
}
ENGINES = ["native", "torch", "paged"]
FIRST, OTHER = chat("A" * 200, text(540)), chat("B" * 20, text(540))


def loaded(model, engine, folder, **options):
    chosen = paged_options() if engine == "paged" else {"engine": engine}
    return AsyncLLM(model, **EXACT | chosen | options, prefix_cache_dir=folder)


@pytest.mark.parametrize(
    ("kind", "engine", "split"),
    [*product(WRITERS, ENGINES, [None]), *product(["window", "hybrid"], ["native", "torch"], [[1, 1, 2]])],
)
async def test_a_restored_prefix_gives_the_cold_answer(tmp_path, caplog, kind, engine, split):
    """After the restart, another conversation is restored whole, and then the first goes on from a fork of that."""
    start = partial(loaded, WRITERS[kind](tmp_path / "model"), engine, split=split)
    cold = [*await answers(start(None), OTHER), *await answers(start(tmp_path), FIRST)]
    warm = await answers(start(tmp_path), OTHER, FIRST)
    for result, expected in zip(warm, cold, strict=True):
        assert result.tokens == expected.tokens
        logprobs = [[each.logprob for each in one.logprobs] for one in (result, expected)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=TOLERANCE)
    shared = next(i for i, (a, b) in enumerate(zip(*(each.prompt_tokens for each in cold), strict=False)) if a != b)
    lengths = [shared, cold[1].usage.prompt_tokens - 1]
    assert [each.usage.cached_tokens for each in warm] == [n - n % 128 * (kind == "dense") for n in lengths]
    assert complaints(caplog) == []


@pytest.mark.parametrize("engine", ["native", "torch"])
async def test_a_cache_in_half_precision_is_restored(tmp_path, engine):
    half = {"dtype": None, "quantize": "int8"} if engine == "native" else {"dtype": "bfloat16"}
    start = partial(loaded, write_hybrid(tmp_path / "model"), engine, tmp_path, **half)
    (cold,), (warm,) = [await answers(start(), FIRST) for _ in range(2)]
    assert (warm.logprobs, warm.usage.cached_tokens) == (cold.logprobs, cold.usage.prompt_tokens - 1)


async def test_other_weights_precisions_engines_and_layouts_never_hit(tmp_path, caplog):
    model = write_checkpoint(tmp_path / "model", model_type="mistral", sliding_window=1000)

    async def reused(engine, **options):
        return (await answers(loaded(model, engine, tmp_path, **options), text(600)))[0].usage.cached_tokens

    quantized = [{"dtype": None, "quantize": name} for name in ("int8", "int4")]
    assert [await reused(engine) for engine in ENGINES] == [0] * 3
    assert [await reused("native", **each) for each in (*quantized, {"split": [2, 2]}, {"max_context": 900})] == [0] * 4
    assert [await reused("torch", **each) for each in ({"dtype": "bfloat16"}, {"quantize": "int8"})] == [0] * 2
    assert await reused("native", threads=2, max_context=1100, max_sequences=3) == 600
    write_checkpoint(model, seed=1, model_type="mistral", sliding_window=1000)
    assert (await reused("native"), complaints(caplog)) == (0, [])


async def test_an_engine_that_cannot_export_is_refused_by_name(tmp_path):
    with pytest.raises(ConfigError, match="The onnx engine cannot export its cache"):
        await loaded(write_checkpoint(tmp_path / "model"), "onnx", tmp_path).start()


def test_a_server_restores_what_the_one_before_it_and_run_have_saved(tmp_path):
    options = ["--model", write_hybrid(tmp_path / "model"), "--engine", "native", "--dtype", "float32", "--threads", 1]
    options += ["--prefix-cache-dir", tmp_path, "--prefix-cache-size", "100MB"]
    assert infercore("run", "--raw", text(800), "--max-tokens", 1, *options).returncode == 0
    assert stored(tmp_path, "*.turn")
    replies = []
    for _ in range(2):
        with serving(*options) as server:
            body = {"max_tokens": 8, "seed": 1, "temperature": 1}
            replies.append(server.http.post("/v1/chat/completions", json=body | {"messages": FIRST}).json())
            raw = server.http.post("/v1/completions", json=body | {"prompt": text(800)}).json()
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait() == 0
    assert replies[0]["choices"] == replies[1]["choices"]
    usages = [each["usage"] for each in (*replies, raw)]
    assert [each["prompt_tokens"] - each["prompt_tokens_details"]["cached_tokens"] for each in usages][1:] == [1, 1]
