"""Steps as messages. No size, shape or id in one reaches an engine unchecked."""

import importlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from infercore.cluster.errors import NodeError, plain
from infercore.cluster.step import Step, Tally
from infercore.cluster.wire import node_pb2 as pb
from infercore.contract import Array, Fork, Row, RowOutput, Sampler, SamplerSettings, TokenLogprob
from infercore.contract.params import MAX_LOGPROBS
from infercore.sampling import LogitProcessor, NumpySampler, Steering

MAX_PREFILL_CHUNK = 2048

_DTYPES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "int32": 4, "int64": 8}
_MAX_DIMENSIONS = 4
_LONGEST_ID = 128


@dataclass(frozen=True, kw_only=True)
class Bounds:
    """What a step of one job can hold. A model with no checkpoint has no known `hidden_size`."""

    vocab_size: int
    hidden_size: int | None
    max_context: int
    max_sequences: int
    n_layers: int = 1
    processors: Mapping[str, LogitProcessor] = field(default_factory=dict)


def encode(step: Step, sender: str) -> pb.Step:
    """What cannot be sent goes as a failed step."""
    try:
        return pb.Step(
            epoch=step.epoch,
            number=step.number,
            rows=[_encode_row(row) for row in step.rows],
            tokens=step.tokens.tolist(),
            hidden=None if step.hidden is None else _encode_tensor(step.hidden),
            forks=[pb.Fork(source=fork.source, target=fork.target, length=fork.length) for fork in step.forks],
            releases=step.releases,
            outputs=[_encode_output(output) for output in step.outputs],
            error=step.error and plain(step.error),
            tallies=[pb.Tally(busy_seconds=each.busy_seconds, sequences=each.sequences) for each in step.tallies],
            failed_at=step.failed_at,
            is_fatal=step.is_fatal,
            failed_rank=step.failed_rank,
        )
    except Exception as error:  # an engine may have returned anything
        return encode(step.failed(f"{sender} cannot send its result: {error}"), sender)


def decode(message: pb.Step, bounds: Bounds, receiver: str) -> Step:
    """What is out of bounds comes back as a failed step."""
    tallies = tuple(Tally(each.busy_seconds, each.sequences) for each in message.tallies)
    try:
        rows, tokens = tuple(_decode_row(row, bounds) for row in message.rows), message.tokens[:]
        _require(len({row.sequence_id for row in rows}) == len(rows) <= bounds.max_sequences, "number of rows")
        _require(sum(row.length for row in rows) == len(tokens) <= MAX_PREFILL_CHUNK + len(rows), "number of tokens")
        _require(len(message.forks) <= len(rows), "number of forks")
        _require(all(math.isfinite(each.busy_seconds) for each in tallies), "tally")
        return Step(
            message.epoch,
            message.number,
            rows,
            np.array(_ids(tokens, bounds), np.int64),
            _decode_tensor(message.hidden, len(tokens), bounds) if message.HasField("hidden") else None,
            tuple(Fork(_id(fork.source), _id(fork.target), fork.length) for fork in message.forks),
            tuple(message.releases),
            tuple(_decode_output(output, bounds) for output in message.outputs),
            plain(message.error) if message.error else None,
            tallies,
            message.failed_at,
            message.is_fatal,
            message.failed_rank,
        )
    except NodeError as error:
        bare = Step(message.epoch, message.number, releases=tuple(message.releases), tallies=(Tally(),) * len(tallies))
        return bare.failed(f"{receiver} {error}")


def _encode_row(row: Row) -> pb.Row:
    return pb.Row(
        sequence_id=row.sequence_id,
        start=row.start,
        length=row.length,
        sampler=None if row.sampler is None else _encode_sampler(row.sampler),
        targets=row.targets,
        logprobs=row.logprobs,
        target_logprobs=row.target_logprobs,
        drafts=row.drafts,
        restore=row.restore,
        save=row.save,
    )


def _decode_row(row: pb.Row, bounds: Bounds) -> Row:
    _require(0 < row.length <= bounds.max_context - row.start and len(row.targets) <= row.length, "row length")
    _require(max(row.logprobs, row.target_logprobs) <= MAX_LOGPROBS, "number of log-probabilities")
    _require(not row.drafts or (row.drafts < row.length and row.HasField("sampler") and not row.targets), "draft")
    sampler = _decode_sampler(row.sampler, bounds) if row.HasField("sampler") else None
    if row.drafts and sampler and sampler.steering:
        _require(sampler.steering.advances, "steering for drafts")
    return Row(
        _id(row.sequence_id),
        row.start,
        row.length,
        sampler,
        tuple(_ids(row.targets[:], bounds)),
        row.logprobs if row.HasField("logprobs") else None,
        row.target_logprobs,
        row.drafts,
        _id(row.restore) if row.HasField("restore") else None,
        _id(row.save) if row.HasField("save") else None,
    )


def _encode_sampler(sampler: Sampler) -> pb.Sampler:
    settings = sampler.settings
    top_k = settings.top_k if 0 < settings.top_k < 2**32 else 0  # any other keeps every token too
    steering = sampler.steering if isinstance(sampler, NumpySampler) else None
    return pb.Sampler(
        position=sampler.position,
        steering=steering.to_bytes() if steering else None,
        **vars(settings) | {"top_k": top_k},
    )


def _decode_sampler(sampler: pb.Sampler, bounds: Bounds) -> NumpySampler:
    settings = SamplerSettings(
        temperature=sampler.temperature,
        top_k=sampler.top_k,
        top_p=sampler.top_p,
        min_p=sampler.min_p,
        seed=sampler.seed,
        choice=sampler.choice,
        prompt_length=sampler.prompt_length,
        vocab_size=sampler.vocab_size or None,
    )
    is_sound = 0 <= settings.temperature <= 100 and 0 <= settings.top_p <= 1 and 0 <= settings.min_p <= 1
    _require(is_sound and sampler.vocab_size <= bounds.vocab_size, "sampler")
    if not sampler.steering:
        return NumpySampler(settings, sampler.position)
    try:
        steering = Steering.from_bytes(sampler.steering, sampler.vocab_size or bounds.vocab_size, bounds.processors)
    except ValueError:
        raise NodeError("was sent a step with a wrong steering.") from None
    return NumpySampler(settings, sampler.position, steering)


def _encode_tensor(array: Array) -> pb.Tensor:
    if (dtype := array.dtype.name) not in _DTYPES:
        raise TypeError(f"hidden states must be one of {', '.join(_DTYPES)}, not {dtype}.")
    return pb.Tensor(dtype=dtype, shape=array.shape, data=array.astype(_little_endian(dtype), copy=False).tobytes())


def _decode_tensor(tensor: pb.Tensor, length: int, bounds: Bounds) -> Array:
    shape, data = tuple(tensor.shape), tensor.data
    _require(tensor.dtype in _DTYPES, f"dtype, {plain(tensor.dtype)[:20]!r}")
    is_due = shape == (length, bounds.hidden_size) if bounds.hidden_size else shape[:1] == (length,)
    _require(is_due and len(shape) <= _MAX_DIMENSIONS and 0 not in shape, f"shape, {shape[: _MAX_DIMENSIONS + 1]}")
    _require(len(data) == math.prod(shape) * _DTYPES[tensor.dtype], "number of bytes")
    return np.frombuffer(bytearray(data), _little_endian(tensor.dtype)).reshape(shape)  # an engine may write to it


def _little_endian(dtype: str) -> "np.dtype[np.generic]":
    if dtype == "bfloat16":
        importlib.import_module("ml_dtypes")  # teaches numpy the name
        return np.dtype(dtype)
    return np.dtype(dtype).newbyteorder("<")


def _encode_output(output: RowOutput) -> pb.Output:
    def encoded(values: tuple[TokenLogprob, ...]) -> list[pb.Logprob]:
        return [
            pb.Logprob(
                token=value.token,
                logprob=value.logprob,
                top_tokens=[token for token, _ in value.top],
                top_logprobs=[logprob for _, logprob in value.top],
            )
            for value in values
        ]

    if output.error is not None:
        return pb.Output(error=plain(output.error))
    return pb.Output(tokens=output.tokens, logprobs=encoded(output.logprobs), scores=encoded(output.scores))


def _decode_output(output: pb.Output, bounds: Bounds) -> RowOutput:
    def decoded(value: pb.Logprob) -> TokenLogprob:
        _require(len(value.top_tokens) == len(value.top_logprobs) <= MAX_LOGPROBS, "number of log-probabilities")
        token, *others = _ids([value.token, *value.top_tokens], bounds)
        return TokenLogprob(token, value.logprob, tuple(zip(others, value.top_logprobs, strict=True)))

    if output.HasField("error"):
        return RowOutput(error=plain(output.error))
    tokens = tuple(_ids(output.tokens[:], bounds))
    return RowOutput(tokens, tuple(map(decoded, output.logprobs)), tuple(map(decoded, output.scores)))


def _ids(tokens: list[int], bounds: Bounds) -> list[int]:
    _require(max(tokens, default=0) < bounds.vocab_size, "token id")
    return tokens


def _id(sequence_id: str) -> str:
    _require(0 < len(sequence_id) <= _LONGEST_ID and sequence_id.isprintable(), "sequence id")
    return sequence_id


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise NodeError(f"was sent a step with a wrong {what}.")
