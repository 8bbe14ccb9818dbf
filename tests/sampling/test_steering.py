from dataclasses import replace

import numpy as np
import pytest

from infercore import EngineError, LogitProcessor, SamplerSettings
from infercore.sampling import NumpySampler, Steering

LOGITS = np.array([4, -4, 1, 2], np.float32)
INSTALLED = {"scale": LogitProcessor("scale", lambda logits, tokens, start, by: logits * by + tokens[start])}


def everything(by=10):
    return Steering(
        repeated=np.array([0, 1]),
        repetition_penalty=2,
        biased=np.array([0, 0, 2]),
        biases=np.array([1, 0.5, -3], np.float32),
        processors={"scale": by},
        history=np.array([3, 1]),
        allowed=np.array([0b0111], np.uint8),
        installed=INSTALLED,
    )


def test_penalty_bias_processor_and_mask_apply_in_that_order_also_after_a_journey():
    for steering in (everything(), Steering.from_bytes(everything().to_bytes(), 4, INSTALLED)):
        assert steering.apply(LOGITS, 1).tolist() == [36, -79, -19, -np.inf]
    assert LOGITS.tolist() == [4, -4, 1, 2]


def test_truncation_comes_after_the_mask():
    steering = Steering(allowed=np.array([0b0110], np.uint8))
    for control in ({"top_k": 1}, {"top_p": 0.1}, {"min_p": 0.9}):
        assert NumpySampler(SamplerSettings(temperature=1, **control), 0, steering).sample(LOGITS) == 2


def test_a_processor_that_leaves_nothing_is_passed_over():
    assert everything(float("nan")).apply(LOGITS, 1).tolist() == [3.5, -8, -2, -np.inf]


def test_a_processor_that_fails_or_is_missing_is_named():
    with pytest.raises(EngineError, match="scale raised IndexError"):
        everything().apply(LOGITS, 5)
    with pytest.raises(EngineError, match="'scale' is not installed"):
        Steering.from_bytes(everything().to_bytes(), 4, {}).apply(LOGITS, 1)


@pytest.mark.parametrize(
    ("data", "vocab_size"),
    [(everything().to_bytes(), 3), (everything().to_bytes(), 9), (everything().to_bytes()[:-1], 4), (b"7\n", 4)],
)
def test_bytes_that_do_not_fit_are_refused(data, vocab_size):
    with pytest.raises(ValueError, match=r"fit together|smaller than|cannot unpack"):
        Steering.from_bytes(data, vocab_size, {})


@pytest.mark.parametrize(
    "change",
    [
        {"repetition_penalty": 1e39},
        {"repetition_penalty": 1e-46},
        {"advances": True, "presence_penalty": 1e39, "frequency_penalty": -1e39},
        {"advances": True, "counts": np.array([2**32 - 1])},
        *({"biases": np.array([bias, bias, 0], np.float32)} for bias in (np.nan, np.inf, 3e38)),
    ],
    ids=str,
)
def test_numbers_that_would_overflow_in_sampling_are_refused(change):
    with pytest.raises(ValueError, match="fit together"):
        Steering.from_bytes(replace(everything(), **change).to_bytes(), 4, INSTALLED)


def test_the_greatest_penalties_that_dry_can_give_are_accepted():
    steering = Steering(biased=np.arange(8192), biases=np.full(8192, -100 * 1e30, np.float32))
    assert Steering.from_bytes(steering.to_bytes(), 8192, {}) == steering
