"""What one position's logits go through before temperature. The head works it out, and it travels with the row."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from infercore.contract import Array, EngineError
from infercore.sampling.processors import LogitProcessor

_LAYOUT = {"repeated": "<u4", "biased": "<u4", "biases": "<f4", "history": "<u4", "allowed": "u1"}


def _nothing() -> Any:
    return field(default_factory=lambda: np.empty(0, np.uint32))


@dataclass(frozen=True, kw_only=True, eq=False)
class Steering:
    """The attributes apply in this order.

    Attributes:
        repeated: The ids that `repetition_penalty` applies to.
        biased: The ids to whose logits `biases` are added.
        processors: The options of each processor to run, by name. They are given `history`.
        allowed: One bit for each id, the lowest first, of which at least one is set. Empty allows all.
        installed: The processors of this process.
    """

    repeated: Array = _nothing()  # noqa: RUF009
    repetition_penalty: float = 1.0
    biased: Array = _nothing()  # noqa: RUF009
    biases: Array = _nothing()  # noqa: RUF009
    processors: Mapping[str, Any] = field(default_factory=dict)
    history: Array = _nothing()  # noqa: RUF009
    allowed: Array = _nothing()  # noqa: RUF009
    installed: Mapping[str, LogitProcessor] = field(default_factory=dict)

    def apply(self, logits: Array, prompt_length: int) -> Array:
        """Return a changed copy of float32 logits `(V,)`."""
        steered = logits.copy()
        if len(self.repeated):
            seen, penalty = steered[self.repeated], np.float32(self.repetition_penalty)
            steered[self.repeated] = np.where(seen > 0, seen / penalty, seen * penalty)
        np.add.at(steered, self.biased, self.biases)
        if self.processors:
            processed = self._masked(self._processed(steered.copy(), prompt_length))
            if np.isfinite(processed.max()):  # or else they left nothing, which must not fail the batch's other rows
                return processed
        return self._masked(steered)

    def to_bytes(self) -> bytes:
        arrays = [getattr(self, name).astype(dtype) for name, dtype in _LAYOUT.items()]
        head = json.dumps([self.repetition_penalty, self.processors, [len(array) for array in arrays]])
        return b"".join([head.encode(), b"\n", *(array.tobytes() for array in arrays)])

    @classmethod
    def from_bytes(cls, data: bytes, vocab_size: int, installed: Mapping[str, LogitProcessor]) -> "Steering":
        """Raise a ValueError unless `to_bytes` made this for such a vocabulary."""
        head, _, body = data.partition(b"\n")
        try:
            penalty, processors, counts = json.loads(head)
            arrays, offset = {}, 0
            for (name, dtype), count in zip(_LAYOUT.items(), counts, strict=True):
                arrays[name] = np.frombuffer(body, dtype, count, offset)
                offset += arrays[name].nbytes
            is_sound = (
                0 < penalty < math.inf
                and isinstance(processors, dict)
                and offset == len(body)
                and len(arrays["biased"]) == len(arrays["biases"])
                and len(arrays["allowed"]) in (0, -(-vocab_size // 8))
                and all(arrays[name].max(initial=0) < vocab_size for name in ("repeated", "biased", "history"))
            )
        except (TypeError, OverflowError, RecursionError) as error:
            raise ValueError(error) from None
        if not is_sound:
            raise ValueError("Its parts do not fit together.")
        return cls(repetition_penalty=penalty, processors=processors, installed=installed, **arrays)

    def _processed(self, logits: Array, prompt_length: int) -> Array:
        for name, options in self.processors.items():
            if name not in self.installed:
                raise EngineError(f"The logit processor {name!r:.80} is not installed where the last stage runs.")
            try:
                result = self.installed[name].apply(logits, self.history.astype(np.int64), prompt_length, options)
                logits = np.asarray(result, np.float32).reshape(logits.shape)
            except Exception as error:
                raise EngineError(f"The logit processor {name} raised {type(error).__name__}: {error}") from error
        return logits

    def _masked(self, logits: Array) -> Array:
        if not len(self.allowed):
            return logits
        is_allowed = np.unpackbits(self.allowed, count=len(logits), bitorder="little").view(bool)
        return np.where(is_allowed, logits, np.float32(-np.inf))
