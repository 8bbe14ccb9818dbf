"""The wire's steps. An input is a message, and then perhaps SPLIT and the steering of each of its samplers.

A steering inside a message can hardly be mutated, since three lengths around it would have to change with it.
"""

from contextlib import suppress
from dataclasses import replace

import ml_dtypes
import numpy as np
from google.protobuf.message import DecodeError

from infercore.cluster.step import Step, Tally
from infercore.cluster.wire import node_pb2 as pb
from infercore.cluster.wire.steps import Bounds, decode, encode
from infercore.contract import EngineError, Fork, Row, RowOutput, SamplerSettings, TokenLogprob
from infercore.sampling import LogitProcessor, NumpySampler, Steering

SPLIT = b"<steering>"
WORDS = [
    *("float16", "bfloat16", "float64", "int64", '"last"', "{}", "[]", "null", "true", "NaN", "Infinity", "-1"),
    *("1e39", "1e-46", "1e308", "9" * 40, ", 0", "\\ud800"),
    *(kind(edge).tobytes() for kind in (np.float32, np.float64) for edge in (np.nan, np.inf, -np.inf, 3e38, 1e-45)),
    b"\xff" * 4,
]
PROCESSORS = {"last": LogitProcessor("last", lambda logits, _, start, step: logits[::step])}
BOUNDS = Bounds(vocab_size=130, hidden_size=2, max_context=50, max_sequences=2, processors=PROCESSORS)
LOGITS = np.linspace(-30, 30, BOUNDS.vocab_size, dtype=np.float32)


def seeds():
    settings = SamplerSettings(temperature=0.7, top_k=5, top_p=0.9, min_p=0.1, seed=1, prompt_length=1, vocab_size=130)
    score = TokenLogprob(7, -0.1, ((7, -0.1),))
    ids, biases = np.array([0, 129]), np.array([-1, 2], np.float32)
    penalties = Steering(repeated=ids, repetition_penalty=1.5, biased=ids, biases=biases)
    steerings = [
        replace(penalties, advances=True, counts=np.array([2]), presence_penalty=0.5, frequency_penalty=0.25),
        replace(penalties, processors={"last": -1}, history=ids),
        Steering(allowed=np.array([0] * 16 + [3], np.uint8)),
        Steering(allowed=np.full(17, 0x55, np.uint8), processors={"last": 0}),
    ]
    rows = (Row("a", 5, 2, NumpySampler(settings, 7), (9,), 0, 2), Row("b", 4, 1, restore="s", save="t"))
    steps = [
        Step(1, 2, rows, np.arange(3), np.ones((3, 2), np.float32), (Fork("c", "a", 5),), ("d",)),
        Step(
            1,
            2,
            (Row("a", 5, 3, NumpySampler(SamplerSettings(), 6), drafts=2),),
            np.arange(3),
            np.ones((3, 2), ml_dtypes.bfloat16),
        ),
        Step(1, 2, outputs=(RowOutput((7,), (score,), (score,)), RowOutput(error="No.")), tallies=(Tally(0.5, 2),)),
    ]
    messages = [encode(step, "a").SerializeToString() for step in (*steps, steps[0].failed("No."))]
    yield from messages
    yield from (message + SPLIT + each.to_bytes() for message in messages[:2] for each in steerings)


def check(data):
    data, _, steering = data.partition(SPLIT)
    try:
        message = pb.Step.FromString(data)
    except DecodeError:
        return
    for row in message.rows:
        if steering and row.HasField("sampler"):
            row.sampler.steering = steering
    for bounds in (replace(BOUNDS, hidden_size=None), BOUNDS):
        step = decode(message, bounds, "b")
        sent = encode(step, "b")
        assert sent.error == (step.error or "")
        assert encode(decode(sent, bounds, "c"), "c").SerializeToString() == sent.SerializeToString()
        assert sum(row.length for row in step.rows) == len(step.tokens)
        assert step.hidden is None or len(step.hidden) == len(step.tokens)
        assert all(0 <= token < bounds.vocab_size for token in step.tokens)
    for row in step.rows:
        assert row.start + row.length <= BOUNDS.max_context
        with suppress(EngineError):
            _sample(row)


def _sample(row):
    """As the last stage does, if every draft is accepted."""
    sampler = row.sampler
    for remaining in range(row.drafts, -1, -1) if sampler else ():
        (token,) = sampler.sample(LOGITS).tolist()
        assert 0 <= token < (sampler.settings.vocab_size or BOUNDS.vocab_size)
        sampler = sampler.after(token) if remaining else sampler
