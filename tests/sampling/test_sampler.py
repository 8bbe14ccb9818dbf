import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from infercore import EngineError, ModelError, SamplerSettings, SamplingParams
from infercore.sampling import NumpySampler
from infercore.sampling.defaults import read_defaults, resolve
from infercore.sampling.truncation import candidates

PROBABILITIES = np.array([0.1, 0.5, 0.05, 0.2, 0.15])
LOGITS = np.log(PROBABILITIES).astype(np.float32)


def frequencies(draws=4000, **settings):
    settings = SamplerSettings(**{"temperature": 1.0, **settings})
    tokens = [NumpySampler(settings, position).sample(LOGITS)[0] for position in range(draws)]
    return np.bincount(tokens, minlength=len(LOGITS)) / draws


def test_the_default_is_greedy_on_the_last_position():
    assert NumpySampler().sample(np.array([[[9.0, 0, 0], [0, 0, 1]]])).tolist() == [2]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.5, 0, 0.2, 0]),
        ({"top_k": 10**30}, PROBABILITIES),
        ({"top_p": 0.8}, [0, 0.5, 0, 0.2, 0.15]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.35}, [0, 0.5, 0, 0.2, 0]),
        ({"min_p": 1}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 0.5, 0, 0.2, 0]),
        ({"vocab_size": 1}, [1, 0, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(settings, weights):
    expected, seen = np.array(weights) / np.sum(weights), frequencies(**settings)
    assert seen == pytest.approx(expected, abs=0.025)
    assert not seen[expected == 0].any()


@given(st.integers(0, 2**32), st.integers(0, 300), st.floats(0.01, 0.99), st.floats(0, 1))
def test_truncation_equals_a_full_sort(seed, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).normal(0, 3, 200)
    logits -= logits.max()
    ranked = np.argsort(-logits)[: top_k or None]
    probabilities = np.exp(logits[ranked]) / np.exp(logits[ranked]).sum()
    before = np.cumsum(probabilities) - probabilities
    assume(np.abs(before - top_p).min() > 1e-9)
    kept = ranked[(before < top_p) & (probabilities >= min_p * probabilities[0])]
    assert set(candidates(logits, SamplerSettings(top_k=top_k, top_p=top_p, min_p=min_p))) == set(kept)


def test_a_nan_is_an_error_and_not_a_token():
    with pytest.raises(EngineError, match="nan"):
        NumpySampler().sample(np.array([0.0, np.nan, 1.0]))


@pytest.mark.parametrize(
    ("file", "request_", "temperature", "top_p"),
    [
        ({}, {}, 0, 1),
        ({}, {"top_p": 1, "top_k": -1, "min_p": 0}, 0, 1),
        ({}, {"seed": 1}, 1, 1),
        ({}, {"n": 2}, 1, 1),
        ({}, {"top_p": 0.5}, 1, 0.5),
        ({"do_sample": True}, {}, 1, 1),
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.9}, {}, 0.6, 0.9),
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.9}, {"temperature": 0}, 0, 0.9),
        ({"do_sample": False, "temperature": 0.6}, {}, 0, 1),
    ],
)
def test_the_request_overrides_the_generation_config(file, request_, temperature, top_p):
    settings = resolve(SamplingParams(**request_), read_defaults(file), 1, 10)[0]
    assert (settings.temperature, settings.top_p) == (temperature, top_p)


def test_a_seed_is_drawn_when_none_is_given():
    assert len({resolve(SamplingParams(), SamplingParams(), 1, 10)[0].seed for _ in range(5)}) == 5


def test_a_default_that_is_not_applied_is_reported(caplog):
    read_defaults({"typical_p": 0.9})
    assert "typical_p" in caplog.text


def test_a_wrong_default_blames_the_file():
    with pytest.raises(ModelError, match=r"generation_config\.json.*top_p"):
        read_defaults({"top_p": 7})
