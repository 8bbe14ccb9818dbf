"""`embed` and `rerank` on tiny encoders. Their numbers are checked in tests/reference."""

import asyncio

import numpy as np
import pytest

from infercore import LLM, AsyncLLM, ConfigError, ModelError, RequestError
from tests.support.checkpoints import edit_json
from tests.support.encoders import MOST_TOKENS, TEXTS, WIDTH, write_encoder
from tests.support.engines import until

LONGEST = "x" * (MOST_TOKENS - 2)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def llm(encoder):
    with LLM(encoder, threads=1) as loaded:
        yield loaded


def test_a_text_has_the_same_vector_alone_among_thousands_and_as_ids(llm):
    alone = np.stack([llm.embed(text) for text in TEXTS])
    assert (alone.shape, alone.dtype) == ((len(TEXTS), WIDTH), np.float32)
    np.testing.assert_allclose(llm.embed(iter(TEXTS * 2000)), np.tile(alone, (2000, 1)), atol=1e-5)
    np.testing.assert_allclose(llm.embed([llm.tokenize(text) for text in TEXTS]), alone, atol=1e-5)
    assert llm.embed([]).shape == (0, WIDTH)


def test_too_long_a_text_is_refused_by_its_index_or_cut_before_its_end_token(llm):
    with pytest.raises(RequestError, match=rf"input\[1\] has 49 tokens.*{MOST_TOKENS} tokens"):
        llm.embed([LONGEST, LONGEST + "y"])
    np.testing.assert_allclose(llm.embed(LONGEST + "y" * 10**7, truncate=True), llm.embed(LONGEST), atol=1e-6)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (["a", None], {}, r"input\[1\] must be text"),
        ([[]], {}, "has no tokens"),
        ([256, 9999, 257], {}, "9999"),
        ([40, 41], {}, "another tokenizer's"),
        ("\ud800", {}, r"input\[0\]"),
        ("a", {"dimensions": WIDTH + 1}, "dimensions"),
        ("a", {"prompt_name": "poem"}, "It has: query, document"),
    ],
)
def test_bad_input_is_named(llm, inputs, options, message):
    with pytest.raises(RequestError, match=message):
        llm.embed(inputs, **options)


def test_a_reranker_gives_the_best_first_with_their_places(tmp_path):
    with LLM(write_encoder(tmp_path, reranks=True), threads=1) as llm:
        ranked = llm.rerank("Which?", iter(TEXTS[:4]))
        assert [each.score for each in ranked] == sorted({each.score for each in ranked}, reverse=True)
        assert [each.document for each in ranked] == [TEXTS[each.index] for each in ranked]
        assert llm.rerank("Which?", TEXTS[:4], top_n=2) == ranked[:2]
        with pytest.raises(RequestError, match=r"documents\[4\] has"):
            llm.rerank("Which?", TEXTS)


def test_a_model_refuses_the_other_tasks(llm, tiny_llama):
    with pytest.raises(RequestError, match="is an embedding model, and this request needs a model that generates"):
        llm.generate("a")
    with pytest.raises(RequestError, match="needs a reranker"):
        llm.rerank("a", ["b"])
    with LLM(tiny_llama, threads=1) as decoder, pytest.raises(RequestError, match="Give --pooling"):
        decoder.embed("a")
    with LLM(tiny_llama, threads=1, pooling="last") as decoder:
        assert np.linalg.norm(decoder.embed("a")) == pytest.approx(1)


async def test_a_short_request_passes_a_long_one_and_a_cancelled_one_leaves_nothing(encoder):
    async with AsyncLLM(encoder, threads=1, max_queue=0) as llm:
        long = asyncio.create_task(llm.embed([LONGEST] * 20_000))
        await until(lambda: llm.status()["waiting"] + llm.status()["running"])
        await llm.embed("a")
        assert not long.done()
        long.cancel()
        await asyncio.wait([long])
        await llm.embed("a")
        assert llm.status()["waiting"] == llm.status()["running"] == 0


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "pools by mean_tokens and max_tokens"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"architectures": ["BertForSequenceClassification"]}, "classifier with 2 labels"),
        ("config_sentence_transformers.json", {"default_prompt_name": "poem"}, "prompt 'poem', but only: document"),
        ("config.json", {}, "Give --pooling"),
    ],
)
def test_a_model_that_would_pool_wrongly_is_refused(tmp_path, file, changes, message):
    edit_json(write_encoder(tmp_path) / file, **changes)
    if file == "config.json":
        (tmp_path / "modules.json").unlink()
    with pytest.raises(ModelError, match=message):
        LLM(tmp_path)


def test_options_that_only_generating_has_are_refused(encoder):
    with pytest.raises(ConfigError, match="use --add-model"):
        LLM(encoder, peers=["127.0.0.1:1"])
    with pytest.raises(ModelError, match="cannot generate"):
        LLM(encoder, pooling="none")
