"""Turns a step's logits into its rows' outputs on the device, so that only those few numbers reach the host."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from infercore import EngineError, Row, RowOutput, Sampler, TokenLogprob
from infercore_torch.kernels import Kernels
from infercore_torch.paged.sampling import ROWS_AT_ONCE, draw
from infercore_torch.paged.transfers import Download, upload


class Answers:
    """Making it queues the work, after which `logits` may be overwritten. Only `read` waits.

    Attributes:
        tokens: On the device, one for each row that has a sampler.
    """

    def __init__(self, rows: Sequence[Row], logits: Tensor, kernels: Kernels) -> None:
        self.rows = rows
        self._device = logits.device
        self._faults: dict[str, str] = {}
        samplers: list[Sampler] = []
        sampled: list[int] = []  # for each sampler, its row of the logits
        scored: list[int] = []  # the same for each target
        reported: list[int] = []  # which of the samplers want a log-probability
        first = 0
        for row in rows:
            scored += range(first, first + len(row.targets))
            first += row.logit_count
            if row.sampler is not None:
                reported += [] if row.logprobs is None else [len(sampled)]
                samplers.append(row.sampler)
                sampled.append(first - 1)
        self.tokens = best = logits.new_empty(0, dtype=torch.int64)
        if samplers:
            own = logits if len(sampled) == len(logits) else logits.index_select(0, self._upload(sampled))
            self.tokens, best, faults = draw(own, samplers, kernels)
            names = [row.sequence_id for row in rows if row.sampler is not None] if faults else []
            self._faults = {names[index]: fault for index, fault in faults.items()}
        results = [self.tokens, best]
        self._target_count = len(scored)
        if scored or reported:
            targets = [target for row in rows for target in row.targets]
            if not all(0 <= target < logits.shape[1] for target in targets):
                raise EngineError(f"Token ids must be from 0 to {logits.shape[1] - 1}.")
            chosen = [self._upload(targets)] if targets else []
            chosen += [self.tokens.index_select(0, self._upload(reported))] if reported else []
            most = max(max(row.logprobs or 0, row.target_logprobs) for row in rows)
            places = self._upload(scored + [sampled[index] for index in reported])
            results += _score(logits, places, torch.cat(chosen), min(most, logits.shape[1]))
        self._download = Download(results, self._device)

    def read(self) -> list[RowOutput]:
        tokens, best, *scoring = self._download.read()
        entries = list(zip(*scoring, strict=True))
        drawn, scores, reports = iter(tokens), iter(entries), iter(entries[self._target_count :])
        greatest = iter(best)
        outputs = []
        for row in self.rows:
            own = () if row.sampler is None else (next(drawn),)
            reported = () if row.logprobs is None else [_logprob(token, next(reports), row.logprobs) for token in own]
            scored = [_logprob(target, next(scores), row.target_logprobs) for target in row.targets]
            if own and not math.isfinite(logit := next(greatest)):
                outputs.append(RowOutput(error=self._faults.get(row.sequence_id) or _fault_of(logit)))
            else:
                outputs.append(RowOutput(own, tuple(reported), tuple(scored)))
        return outputs

    def _upload(self, values: list[int]) -> Tensor:
        return upload(np.array(values, np.int64), self._device)


def _fault_of(logit: float) -> str:
    if logit == -math.inf:
        return "The model gave no chance to any token that the request allows."
    return f"The model gave a logit of {logit}. Its weights may be damaged."


def _score(logits: Tensor, places: Tensor, tokens: Tensor, alternatives: int) -> list[Tensor]:
    """Return the log-probability of each token at its row of `logits`, and the likeliest there with their ids."""
    pieces = []
    for start in range(0, len(places), ROWS_AT_ONCE):
        part = slice(start, start + ROWS_AT_ONCE)
        logprobs = logits.index_select(0, places[part]).float().log_softmax(1)
        pieces.append((logprobs.gather(1, tokens[part, None])[:, 0], *logprobs.topk(max(alternatives, 1))))
    return [torch.cat(column) for column in zip(*pieces, strict=True)]


def _logprob(token: int, entry: tuple[float, list[float], list[int]], count: int) -> TokenLogprob:
    logprob, values, ids = entry
    top = sorted(zip(ids, values, strict=True), key=lambda pair: (-pair[1], pair[0]))
    return TokenLogprob(token, logprob, tuple(top[:count]))
