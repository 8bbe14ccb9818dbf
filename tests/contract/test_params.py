import math

import numpy as np
import pytest

from infercore import RequestError, SamplingParams


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", -1),
        ("max_tokens", 1.5),
        ("max_tokens", True),
        ("temperature", -0.1),
        ("temperature", math.nan),
        ("temperature", "1"),
        ("top_k", -2),
        ("top_p", 1.1),
        ("min_p", -1),
        ("seed", 2**64),
        ("n", 0),
        ("n", None),
        ("n", 129),
        ("logprobs", 21),
        ("ignore_eos", "false"),
        ("stop", [""]),
        ("stop", [1]),
        ("stop", ["x"] * 17),
        ("stop", "x" * 257),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(RequestError, match=name) as raised:
        SamplingParams(**{name: value})
    assert raised.value.param == name


def test_one_stop_string_is_not_read_as_its_letters():
    assert SamplingParams(stop="END").stop == ("END",)


def test_numpy_numbers_become_plain_ones():
    assert type(SamplingParams(seed=np.int64(3)).seed) is int


def test_params_can_be_keys_whatever_they_hold():
    def made(bias):
        tools = [{"type": "function", "function": {"name": "now"}}]
        lists = {"stop": ["."], "bad_words": ["no"], "documents": [{"text": "Hi"}], "dry_sequence_breakers": [1]}
        return SamplingParams(logit_bias={1: bias}, tools=tools, tool_choice=tools[0], **lists)

    assert len({made(1), made(1), made(2), SamplingParams()}) == 3
