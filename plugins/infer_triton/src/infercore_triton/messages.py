"""What the engine and a hosted stage say to each other: a JSON object, and at most one array, each as raw bytes."""

import base64
import importlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import numpy as np
from pydantic import TypeAdapter

from infercore import (
    Batch,
    ConfigError,
    EngineError,
    Fork,
    ModelError,
    Row,
    RowOutput,
    SamplerSettings,
    Shard,
    TokenLogprob,
    UnavailableError,
)
from infercore.contract import Array
from infercore.sampling import LogitProcessor, NumpySampler, Steering

PROTOCOL = 3
"""Both ends must have the same. Raise it when a field is added to anything that they send."""

REQUEST, REPLY = "infercore_request", "infercore_reply"
ERRORS = {kind.__name__: kind for kind in (ConfigError, EngineError, ModelError, UnavailableError)}

_DTYPES = ("float16", "bfloat16", "float32", "float64", "int32", "int64")
_NOT_SENT = ("pooled", "second_segment")  # a hosted stage never pools
_Data = TypeVar("_Data")


@dataclass(frozen=True)
class Message:
    """It travels as one UINT8 tensor: the JSON, a line end, and the array's bytes. Triton has no bfloat16 in numpy."""

    fields: dict[str, Any]
    array: Array | None = None

    def pack(self) -> Array:
        form = None if self.array is None else [self.array.dtype.name, self.array.shape]
        text = json.dumps(self.fields | {"protocol": PROTOCOL, "array": form}).encode()
        return np.frombuffer(b"%s\n%s" % (text, b"" if self.array is None else self.array.tobytes()), np.uint8)

    @classmethod
    def unpack(cls, tensor: Array) -> "Message":
        text, _, data = tensor.tobytes().partition(b"\n")
        fields = json.loads(text)
        if (protocol := fields.pop("protocol", None)) != PROTOCOL:
            raise ConfigError(
                f"One end has protocol {protocol} and one {PROTOCOL}. Give both the same infercore-triton."
            )
        if (form := fields.pop("array")) is None:
            return cls(fields)
        if form[0] not in _DTYPES:
            raise EngineError(f"An array must be one of {', '.join(_DTYPES)}.")
        if form[0] == "bfloat16":
            importlib.import_module("ml_dtypes")  # teaches numpy the name
        return cls(fields, np.frombuffer(bytearray(data), form[0]).reshape(form[1]))


def read_dataclass(kind: type[_Data], fields: Mapping[str, Any]) -> _Data:
    """Undo `asdict` and JSON, which lose the types of nested dataclasses and of tuples."""
    return TypeAdapter(kind).validate_python(fields)


def batch_fields(batch: Batch) -> dict[str, Any]:
    def row_fields(row: Row) -> dict[str, Any]:
        fields = {name: value for name, value in vars(row).items() if name not in _NOT_SENT}
        if (sampler := row.sampler) is None:
            return fields
        steering = sampler.steering if isinstance(sampler, NumpySampler) else None
        spelt = steering and base64.b64encode(steering.to_bytes()).decode()
        return fields | {"sampler": [vars(sampler.settings), sampler.position, spelt]}

    return {
        "rows": [row_fields(row) for row in batch.rows],
        "tokens": batch.tokens.tolist(),
        "forks": [vars(fork) for fork in batch.forks],
        "releases": batch.releases,
    }


def read_batch(message: Message, shard: Shard, processors: Mapping[str, LogitProcessor]) -> Batch:
    def read_sampler(fields: dict[str, Any], position: int, spelt: str | None) -> NumpySampler:
        settings = SamplerSettings(**fields)
        steering = Steering.from_bytes(base64.b64decode(spelt), settings.vocab_size or 0, processors) if spelt else None
        return NumpySampler(settings, position, steering)

    def read_row(sampler: Any, targets: list[int], **fields: Any) -> Row:
        return Row(**fields, sampler=sampler and read_sampler(*sampler), targets=tuple(targets))

    fields = message.fields
    rows, tokens = tuple(read_row(**row) for row in fields["rows"]), np.array(fields["tokens"], np.int64)
    if tokens.shape != (sum(row.length for row in rows),):
        raise EngineError("The batch's rows do not add up to its tokens.")
    forks = tuple(Fork(**fork) for fork in fields["forks"])
    return Batch(shard, rows, tokens, message.array, forks, tuple(fields["releases"]))


def output_fields(outputs: tuple[RowOutput, ...]) -> list[dict[str, Any]]:
    return [asdict(output) for output in outputs]


def read_outputs(fields: list[dict[str, Any]]) -> tuple[RowOutput, ...]:
    def scores(values: list[dict[str, Any]]) -> tuple[TokenLogprob, ...]:
        return tuple(TokenLogprob(each["token"], each["logprob"], tuple(map(tuple, each["top"]))) for each in values)

    return tuple(
        RowOutput(tuple(each["tokens"]), scores(each["logprobs"]), scores(each["scores"]), each["error"])
        for each in fields
    )
