"""A member's traffic with the rest of its group, for c/exchange.c."""

import ctypes
from collections.abc import Sequence

import numpy as np

from infercore.contract import Array, Group
from infercore_native import memory, structures
from infercore_native.structures import FLOAT_BITS

_BLOCK = 32  # numbers that share a scale
_LOGIT_BITS = 16


def encoded_size(bits: int, width: int) -> int:
    """The bytes in which so many numbers travel."""
    return 4 * width if bits == FLOAT_BITS else -(-width // _BLOCK) * (4 + _BLOCK * bits // 8)


class Exchange:
    """Partial sums travel in so many `bits`. Unless those are floats, logits travel in 16."""

    def __init__(self, kernels: ctypes.CDLL, group: Group, bits: int, hidden_size: int) -> None:
        self._kernels, self._group, self._bits = kernels, group, bits
        self._width = group.size * encoded_size(bits, hidden_size)
        self._fault: BaseException | None = None
        self._room = memoryview(b"")
        self._callback = structures.AllGather(self._all_gather)

    def described(self, positions: int) -> structures.Group:
        """Make room for so many positions."""
        room = memory.zeros(positions * self._width)
        self._room = room.data
        return structures.Group(self._callback, room.ctypes.data, self._group.rank, self._group.size, self._bits)

    def take_fault(self) -> BaseException | None:
        """Return what made an exchange fail, which could not be raised through the kernels."""
        fault, self._fault = self._fault, None
        return fault

    def whole_logits(self, own: Array, rows: Sequence[range]) -> Array:
        """Given this member's, return all the logits on the leader. `rows` has each member's token ids."""
        kernels, rank = self._kernels, self._group.rank
        bits = FLOAT_BITS if self._bits == FLOAT_BITS else _LOGIT_BITS
        parts = [np.empty((len(own), encoded_size(bits, len(ids))), np.uint8) for ids in rows]
        for logits, encoded in zip(own, parts[rank], strict=True) if rank else ():
            kernels.encode_row(bits, len(logits), logits.ctypes.data, encoded.ctypes.data)
        self._group.collective.gather([part.ravel().data for part in parts])
        if rank:
            return own
        whole = np.zeros((len(own), rows[-1].stop), np.float32)
        whole[:, : rows[0].stop] = own
        for ids, part in zip(rows[1:], parts[1:], strict=True):
            for logits, encoded in zip(whole[:, ids.start :], part, strict=True):
                kernels.add_row(bits, len(ids), encoded.ctypes.data, logits.ctypes.data)
        return whole

    def _all_gather(self, size: int) -> bool:
        try:
            room = self._room
            self._group.collective.all_gather([room[at : at + size] for at in range(0, size * self._group.size, size)])
        except BaseException as error:
            self._fault = error
            return False
        return True
