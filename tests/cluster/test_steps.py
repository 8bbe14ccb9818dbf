from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from infercore.cluster.step import Step, Tally
from infercore.cluster.wire import node_pb2 as pb
from infercore.cluster.wire.steps import Bounds, decode, encode
from infercore.contract import Fork, Row, RowOutput, SamplerSettings, TokenLogprob
from infercore.sampling import NumpySampler, Steering

BOUNDS = Bounds(vocab_size=100, hidden_size=4, max_context=50, max_sequences=2)
SETTINGS = SamplerSettings(temperature=0.7, top_k=5, top_p=0.9, min_p=0.1, seed=2**64 - 1, choice=1, prompt_length=3)
SCORE = TokenLogprob(7, -0.1, ((7, -0.1), (8, -np.inf)))
STEP = Step(
    epoch=1,
    number=2,
    rows=(Row("a", 5, 2, NumpySampler(SETTINGS, 7), (9,), 0, 2), Row("b", 49, 1, restore="s", save="t")),
    tokens=np.array([1, 2, 99]),
    hidden=np.arange(12, dtype=np.float32).reshape(3, 4) / 7,
    forks=(Fork("c", "a", 5),),
    releases=("d",),
    outputs=(RowOutput((7,), (SCORE,), (SCORE,)), RowOutput()),
    tallies=(Tally(0.5, 2),),
)


def across(message):
    return decode(pb.Step.FromString(message.SerializeToString()), BOUNDS, "b")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int64, ">f4"])
def test_a_step_arrives_as_it_was_sent(dtype):
    sent = replace(STEP, hidden=np.asfortranarray(STEP.hidden.astype(dtype)))
    arrived = across(encode(sent, "a"))
    assert replace(arrived, tokens=None, hidden=None) == replace(sent, tokens=None, hidden=None)
    assert (arrived.tokens.tolist(), arrived.hidden.tolist()) == (sent.tokens.tolist(), sent.hidden.tolist())
    assert arrived.hidden.dtype.name == sent.hidden.dtype.name
    assert arrived.hidden.flags.writeable


def test_a_token_costs_the_same_bytes_however_long_the_answer_is():
    def size(position):
        row = Row("a", position, 1, NumpySampler(SETTINGS, position + 1))
        return encode(Step(1, 1, (row,), np.array([1]), STEP.hidden[:1]), "a").ByteSize()

    assert size(200) == size(16_000) < 120


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda step: setattr(step.hidden, "dtype", "object"), "dtype, 'object'"),
        (lambda step: setattr(step.hidden, "data", b"short"), "number of bytes"),
        (lambda step: step.hidden.shape.reverse(), "shape, (4, 3)"),
        (lambda step: step.hidden.shape.extend([2**32 - 1] * 1000), "shape"),
        (lambda step: step.tokens.__setitem__(0, 100), "token id"),
        (lambda step: step.tokens.append(1), "number of tokens"),
        (lambda step: setattr(step.rows[1], "start", 50), "row length"),
        (lambda step: setattr(step.rows[1], "length", 0), "row length"),
        (lambda step: setattr(step.rows[1], "sequence_id", "a"), "number of rows"),
        (lambda step: setattr(step.rows[1], "sequence_id", "\x1b[2J"), "sequence id"),
        (lambda step: step.rows.add(sequence_id="c", length=1), "number of rows"),
        (lambda step: setattr(step.rows[0], "logprobs", 10**6), "number of log-probabilities"),
        (lambda step: setattr(step.rows[0].sampler, "temperature", float("nan")), "sampler"),
        (lambda step: step.outputs[0].tokens.append(100), "token id"),
        (lambda step: step.outputs[0].logprobs[0].top_tokens.append(1), "number of log-probabilities"),
    ],
)
def test_a_step_that_is_out_of_bounds_fails_and_keeps_its_releases(spoil, named):
    spoil(message := encode(STEP, "a"))
    step = across(message)
    assert step.error.startswith(f"b was sent a step with a wrong {named}")
    assert (step.number, step.rows, step.hidden, step.releases) == (2, (), None, ("d",))


@pytest.mark.parametrize("advances", [False, True])
def test_drafts_need_a_steering_that_advances(advances):
    row = Row("a", 5, 3, NumpySampler(SETTINGS, 6, Steering(advances=advances)), drafts=2)
    step = across(encode(Step(1, 1, (row,), np.arange(3)), "a"))
    assert step.error == (None if advances else "b was sent a step with a wrong steering for drafts.")


def test_hidden_states_that_cannot_be_sent_fail_the_step():
    step = across(encode(replace(STEP, hidden=np.array([object()])), "a"))
    assert step.error.startswith("a cannot send its result: hidden states must be one of")


@settings(max_examples=500, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 10**4), st.integers(0, 255)), min_size=1, max_size=3))
def test_garbled_bytes_never_reach_an_engine_out_of_bounds(changes):
    data = bytearray(encode(STEP, "a").SerializeToString())
    for place, value in changes:
        data[place % len(data)] = value
    try:
        message = pb.Step.FromString(bytes(data))
    except DecodeError:
        return
    step = decode(message, BOUNDS, "b")
    assert sum(row.length for row in step.rows) == len(step.tokens)
    assert all(row.start + row.length <= 50 for row in step.rows)
    assert all(0 <= token < 100 for token in step.tokens)
    assert step.hidden is None or step.hidden.shape == (len(step.tokens), 4)
