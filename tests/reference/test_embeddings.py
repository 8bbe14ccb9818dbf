"""Embeddings and rerank scores, beside those of sentence-transformers."""

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks.embeddings import MODELS, sentences
from infercore import LLM
from tests.support.checkpoints import edit_json
from tests.support.encoders import ENCODERS, TEXTS, write_encoder, write_modules
from tests.support.families import CASES, save_random

pytestmark = pytest.mark.slow

ENGINES = ("native", "onnx", "torch")
TOLERANCE = 1e-4
EXACT = {"dtype": "float32", "threads": 1, "device": "cpu"}
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PROSE = [*sentences(24), "", " ", "Grüße aus 東京 😀", "Far too long. " * 400]
PROMPTS = {"prompts": {"query": "Find: ", "document": "Text: "}}
WITH_A_LONG_ONE = [*TEXTS, "Too long for it. " * 9]


def scores(llm, query, documents):
    return [each.score for each in sorted(llm.rerank(query, documents, truncate=True), key=lambda each: each.index)]


@pytest.mark.parametrize("model", MODELS)
def test_a_real_model_embeds_the_same_on_each_engine_and_nearly_so_by_default(model):
    expected = SentenceTransformer(model, device="cpu").encode(PROSE, batch_size=4)
    directions = expected / np.linalg.norm(expected, axis=1, keepdims=True)
    for engine in ENGINES:
        with LLM(model, engine=engine, **EXACT) as llm:
            np.testing.assert_allclose(llm.embed(PROSE, truncate=True), expected, rtol=0, atol=TOLERANCE)
        with LLM(model, engine=engine, threads=1, device="cpu") as llm:
            assert np.sum(llm.embed(PROSE, truncate=True, normalize=True) * directions, axis=1).min() > 0.999


@pytest.mark.parametrize("engine", ["onnx", "torch"])
def test_an_engine_that_keeps_encoders_as_floats_quantises_one_when_asked(engine):
    expected = SentenceTransformer(MODELS[0], device="cpu").encode(PROSE, batch_size=4)
    with LLM(MODELS[0], engine=engine, threads=1, device="cpu", quantize="int8") as llm:
        assert 0.995 < np.sum(llm.embed(PROSE, truncate=True) * expected, axis=1).min() < 1 - 1e-5


def test_the_real_reranker_scores_the_same_on_each_engine():
    query = "How is an exception raised?"
    expected = CrossEncoder(RERANKER, device="cpu").predict([(query, text) for text in PROSE if text], batch_size=4)
    for engine in ENGINES:
        with LLM(RERANKER, engine=engine, **EXACT) as llm:
            assert scores(llm, query, [*filter(None, PROSE)]) == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize(
    ("model_type", "modules"),
    [
        ("bert", {"mode": "cls_token", "dense": 24}),
        ("bert", {"normalizes": False, "pools_prompt": False, "default_prompt_name": "document", **PROMPTS}),
        ("xlm-roberta", PROMPTS),
    ],
)
def test_an_encoder_has_the_modules_that_its_files_state_however_it_is_split(tmp_path, model_type, modules):
    peer = SentenceTransformer(str(write_encoder(tmp_path, model_type, layers=3, **modules)), device="cpu")
    for engine, split in [*((each, None) for each in ENGINES), (ENGINES, [1, 1, 1]), (ENGINES[::-1], [1, 1, 1])]:
        with LLM(tmp_path, engine=engine, split=split, **EXACT) as llm:
            for name in (None, "query"):
                own = llm.embed(WITH_A_LONG_ONE, prompt_name=name, truncate=True)
                np.testing.assert_allclose(own, peer.encode(WITH_A_LONG_ONE, prompt_name=name), rtol=0, atol=TOLERANCE)
            expected = peer.encode(TEXTS[:3], truncate_dim=8, normalize_embeddings=True)
            np.testing.assert_allclose(llm.embed(TEXTS[:3], dimensions=8, normalize=True), expected, atol=TOLERANCE)


@pytest.mark.parametrize("model_type", ENCODERS)
def test_a_reranker_cuts_a_pair_as_the_peer_does(tmp_path, model_type):
    peer = CrossEncoder(str(write_encoder(tmp_path, model_type, reranks=True)), device="cpu")
    for engine in ENGINES:
        with LLM(tmp_path, engine=engine, **EXACT) as llm:
            for query in ("Which?", "A query of just thirty letters", "A long query. " * 9):
                expected = peer.predict([(query, text) for text in WITH_A_LONG_ONE])
                assert scores(llm, query, WITH_A_LONG_ONE) == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("mode", ["lasttoken", "mean_tokens"])
def test_a_decoder_that_was_saved_as_qwen3_embedding_is_pools_across_chunks_and_cached_prefixes(tmp_path, mode):
    save_random(tmp_path / "whole", CASES["qwen3 plain"]).model.save_pretrained(folder := tmp_path / "body")
    for file in (tmp_path / "whole").glob("tokenizer*"):
        file.rename(folder / file.name)
    edit_json(folder / "tokenizer_config.json", bos_token="<s>", pad_token="</s>", chat_template=None)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    write_modules(folder, mode, **PROMPTS)
    edit_json(folder / "sentence_bert_config.json", max_seq_length=2048)
    texts = [*TEXTS, "Several chunks. " * 70, "Several chunks. " * 70 + "And more."]
    expected = SentenceTransformer(str(folder), device="cpu").encode(texts, prompt_name="query", batch_size=1)
    for engine, split in [*((each, None) for each in ENGINES), (ENGINES, [1, 2, 1])]:
        with LLM(folder, engine=engine, split=split, **EXACT) as llm:
            for _ in range(2):
                np.testing.assert_allclose(llm.embed(texts, prompt_name="query"), expected, rtol=0, atol=TOLERANCE)
