"""Penalties, biases and masks on the device. The host's work is in proportion to the ids that they name."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from infercore import EngineError
from infercore.contract import Array
from infercore.sampling import Steering
from infercore_torch.controls import distinct_biases
from infercore_torch.paged.transfers import upload


def steer(logits: Tensor, steerings: Sequence[Steering]) -> Tensor:
    """Do in place to contiguous float32 `logits` `[N, V]` what each row's `Steering.apply` does, but for processors."""
    flat, size, device = logits.view(-1), logits.shape[1], logits.device
    if any(counts := [len(each.repeated) for each in steerings]):
        cells = _cells([each.repeated for each in steerings], size, device)
        penalties = upload(np.array([each.repetition_penalty for each in steerings], np.float32).repeat(counts), device)
        seen = flat.index_select(0, cells)
        flat.index_copy_(0, cells, torch.where(seen > 0, seen / penalties, seen * penalties))
    nothing = np.empty(0, np.uint32), np.empty(0, np.float32)
    for parts in zip_longest(*map(distinct_biases, steerings), fillvalue=nothing):
        cells = _cells([ids for ids, _ in parts], size, device)
        biases = upload(np.concatenate([biases for _, biases in parts], dtype=np.float32), device)
        flat.index_copy_(0, cells, flat.index_select(0, cells) + biases)
    if masked := [index for index, each in enumerate(steerings) if len(each.allowed)]:
        packed = np.zeros((len(masked), -(-size // 8), 1), np.uint8)
        for own, index in zip(packed, masked, strict=True):
            allowed = steerings[index].allowed[: len(own)]
            own[: len(allowed), 0] = allowed
        bits = upload(packed, device) >> torch.arange(8, dtype=torch.uint8, device=device) & 1
        rows = upload(np.array(masked, np.int64), device)
        logits.index_copy_(
            0, rows, logits.index_select(0, rows).masked_fill_(bits.flatten(1)[:, :size] == 0, -torch.inf)
        )
    return logits


def _cells(ids: list[Array], size: int, device: torch.device) -> Tensor:
    """Return where each row's `ids` are in the flattened logits."""
    cells = np.concatenate(ids, dtype=np.int64, casting="unsafe")
    if not 0 <= cells.min() <= cells.max() < size:
        raise EngineError(f"Token ids must be from 0 to {size - 1}.")
    cells += np.arange(0, len(ids) * size, size).repeat([len(each) for each in ids])
    return upload(cells, device)
