"""One position's penalties, biases and mask. The head node works them out, and they travel with the row."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from infercore.contract import Array, EngineError
from infercore.contract.params import RANGES
from infercore.sampling.processors import LogitProcessor

_LAYOUT = {"repeated": "<u4", "biased": "<u4", "biases": "<f4", "history": "<u4", "allowed": "u1"}
_ADVANCING_LAYOUT = _LAYOUT | {"counts": "<u4"}
_SCALARS = ("repetition_penalty", "processors", "advances", "presence_penalty", "frequency_penalty")
_MOST_BIAS = 1e37  # in all, so that no sum overflows float32. DRY gives each of 8,192 tokens 1e32 at most.


def _nothing() -> Any:
    return field(default_factory=lambda: np.empty(0, np.uint32))


@dataclass(frozen=True, kw_only=True, eq=False)
class Steering:
    """What one position's logits go through before temperature, in the order of the attributes.

    Attributes:
        repeated: The ids that `repetition_penalty` applies to.
        biased: The ids to whose logits `biases` are added. An id may occur twice.
        processors: The options of each processor to run, by name. They are given `history`.
        allowed: One bit for each id, the lowest first, of which at least one is set. Empty allows all.
        installed: The processors of this process.
        advances: The next position's steering follows from this one and the token alone, and `after` gives it.
        counts: For `after`: how often the answer holds each of the last `len(counts)` ids of `biased`, which differ.
            The bias of each is `-(presence_penalty + frequency_penalty * count)`, rounded to float32 once.
    """

    repeated: Array = _nothing()  # noqa: RUF009
    repetition_penalty: float = 1.0
    biased: Array = _nothing()  # noqa: RUF009
    biases: Array = _nothing()  # noqa: RUF009
    processors: Mapping[str, Any] = field(default_factory=dict)
    history: Array = _nothing()  # noqa: RUF009
    allowed: Array = _nothing()  # noqa: RUF009
    installed: Mapping[str, LogitProcessor] = field(default_factory=dict)
    advances: bool = False
    counts: Array = _nothing()  # noqa: RUF009
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Steering)
            and all(getattr(self, name) == getattr(other, name) for name in _SCALARS)
            and all(_are_equal(getattr(self, name), getattr(other, name)) for name in _ADVANCING_LAYOUT)
        )

    def __hash__(self) -> int:
        return hash((self.repetition_penalty, len(self.repeated), len(self.biased)))

    def after(self, token: int) -> "Steering":
        """Return the next position's steering, if this position draws `token`. It is `self` if nothing changes."""
        if not self.advances:
            raise ValueError("This steering does not advance: only the head node knows the next position's.")
        changes = self._counted(token) if self.presence_penalty or self.frequency_penalty else {}
        if self.repetition_penalty != 1 and _index(self.repeated, token) < 0:
            changes["repeated"] = _appended(self.repeated, token)
        if not changes:
            return self
        following = object.__new__(Steering)  # `replace` takes ten times as long, and this runs for each token
        following.__dict__.update(self.__dict__, **changes)
        return following

    def keeps_best(self, token: int) -> bool:
        """Whether `token`, having the greatest logit before `apply`, is sure to have it afterwards."""
        byte, bit = divmod(token, 8)
        is_allowed = not len(self.allowed) or (byte < len(self.allowed) and self.allowed[byte] >> bit & 1)
        if self.processors or not is_allowed:
            return False
        if len(self.repeated) and (self.repetition_penalty < 1 or _index(self.repeated, token) >= 0):
            return False
        return not len(self.biased) or (_index(self.biased, token) < 0 and self.biases.max() <= 0)

    def apply(self, logits: Array, prompt_length: int) -> Array:
        """Return a changed copy of float32 logits `(V,)`."""
        steered = logits.copy()
        if len(self.repeated):
            repeated = self.repeated.astype(np.intp)
            seen, penalty = steered[repeated], np.float32(self.repetition_penalty)
            steered[repeated] = np.where(seen > 0, seen / penalty, seen * penalty)
        if len(self.biased):
            np.add.at(steered, self.biased, self.biases)
        if self.processors:
            processed = self._masked(self._processed(steered.copy(), prompt_length).copy())
            if np.isfinite(processed.max()):  # or else they left nothing, which must not fail the batch's other rows
                return processed
        return self._masked(steered)

    def to_bytes(self) -> bytes:
        layout = _ADVANCING_LAYOUT if self.advances else _LAYOUT
        arrays = [getattr(self, name).astype(dtype, copy=False) for name, dtype in layout.items()]
        rates = [self.presence_penalty, self.frequency_penalty] if self.advances else []
        head = json.dumps([self.repetition_penalty, self.processors, [len(array) for array in arrays], *rates])
        return b"".join([head.encode(), b"\n", *(array.tobytes() for array in arrays)])

    @classmethod
    def from_bytes(cls, data: bytes, vocab_size: int, installed: Mapping[str, LogitProcessor]) -> "Steering":
        """Raise a ValueError unless `to_bytes` made this for such a vocabulary."""
        head, _, body = data.partition(b"\n")
        try:
            penalty, processors, lengths, *rates = json.loads(head)
            presence, frequency = rates or (0.0, 0.0)
            penalties = {"repetition_penalty": penalty, "presence_penalty": presence, "frequency_penalty": frequency}
            arrays, offset = {}, 0
            for (name, dtype), length in zip((_ADVANCING_LAYOUT if rates else _LAYOUT).items(), lengths, strict=True):
                arrays[name] = np.frombuffer(body, dtype, length, offset)
                offset += arrays[name].nbytes
            is_sound = (
                all(RANGES[name][1] <= value <= RANGES[name][2] for name, value in penalties.items())
                and isinstance(processors, dict)
                and offset == len(body)
                and len(arrays["biased"]) == len(arrays["biases"]) >= len(arrays.get("counts", ()))
                and len(arrays["allowed"]) in (0, -(-vocab_size // 8))
                and all(arrays[name].max(initial=0) < vocab_size for name in ("repeated", "biased", "history"))
                and np.isfinite(arrays["biases"]).all()
                and np.abs(arrays["biases"]).sum(dtype=np.float64) < _MOST_BIAS
                and np.max(arrays.get("counts", ()), initial=0) < 2**31
            )
        except (TypeError, OverflowError, RecursionError) as error:
            raise ValueError(error) from None
        if not is_sound:
            raise ValueError("Its parts do not fit together.")
        return cls(
            repetition_penalty=penalty,
            processors=processors,
            installed=installed,
            advances=bool(rates),
            presence_penalty=presence,
            frequency_penalty=frequency,
            **arrays,
        )

    def _counted(self, token: int) -> dict[str, Array]:
        first = len(self.biased) - len(self.counts)
        index = _index(self.biased[first:], token)
        count = 1 if index < 0 else int(self.counts[index]) + 1
        bias = -(self.presence_penalty + self.frequency_penalty * count)
        if index < 0:
            return {
                "biased": _appended(self.biased, token),
                "biases": _appended(self.biases, bias, np.float32),
                "counts": _appended(self.counts, count),
            }
        biases, counts = self.biases.copy(), self.counts.copy()
        biases[first + index], counts[index] = bias, count
        return {"biases": biases, "counts": counts}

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
        """Mask `logits`, perhaps in place. A few bans, or a few exceptions to them, cost no pass over the logits."""
        allowed, size = self.allowed, len(logits)
        if not len(allowed):
            return logits
        few = len(allowed) // 16
        if len(allowed) * 8 >= size and np.count_nonzero(banned := ~allowed) <= few:
            logits[_set_bits(banned, size)] = -np.inf
            return logits
        if np.count_nonzero(allowed) <= few:
            masked, ids = np.full_like(logits, -np.inf), _set_bits(allowed, size)
            masked[ids] = logits[ids]
            return masked
        is_allowed = np.unpackbits(allowed, count=size, bitorder="little").view(bool)
        return np.where(is_allowed, logits, np.float32(-np.inf))


def _set_bits(packed: Array, size: int) -> Array:
    places = np.flatnonzero(packed != 0)
    bits = np.flatnonzero(np.unpackbits(packed[places], bitorder="little").view(bool))
    ids: Array = places[bits >> 3] * 8 + (bits & 7)
    return ids[: np.searchsorted(ids, size)]


def _index(ids: Array, token: int) -> int:
    """Where `token` first is in `ids`, or -1."""
    if not len(ids):
        return -1
    index = int((ids == token).argmax())
    return index if ids[index] == token else -1


def _appended(array: Array, value: float, dtype: type = np.uint32) -> Array:
    longer: Array = np.empty(len(array) + 1, dtype)
    longer[:-1], longer[-1] = array, value
    return longer


def _are_equal(first: Array, second: Array) -> bool:
    if first is second or first.dtype != second.dtype:
        return first is second or np.array_equal(first, second)
    return first.tobytes() == second.tobytes()
