"""Turns a step's logits into its rows' outputs on the device, so that only those few numbers reach the host."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from infercore import Batch, EngineError, Row, RowOutput, Sampler, TokenLogprob
from infercore.sampling import NumpySampler
from infercore_torch.paged.sampling import DeviceSampler
from infercore_torch.paged.transfers import Download, upload

SCORED_AT_ONCE = 64


class Answers:
    """Making it queues the work, after which `logits` may be overwritten. Only `read` waits.

    A row's position after a draft is drawn from as if that draft were right, so all are drawn at once.

    Attributes:
        tokens: On the device, for each row that has a sampler, one and then one for each of its drafts.
    """

    def __init__(self, batch: Batch, logits: Tensor, places: Sequence[int], sampler: DeviceSampler) -> None:
        """`places` has the row of `logits` for each of the batch's wanted positions."""
        self.rows, self._device = batch.rows, logits.device
        self._drafts: dict[str, list[int]] = {}
        draws: list[tuple[int, Sampler]] = []
        scored: list[int] = []  # for each target, its row of the logits
        reported: list[int] = []  # which of the draws want a log-probability
        first = end = 0
        for row in batch.rows:
            end += row.length
            if row.targets or row.drafts or row.sampler is None:
                scored += places[first : first + len(row.targets)]
                first += row.logit_count
            else:
                first += 1
            if row.sampler is None:
                continue
            if row.logprobs is not None:
                reported += range(len(draws), len(draws) + row.drafts + 1)
            draws.append((places[first - 1 - row.drafts], row.sampler))
            if row.drafts:
                drafts = self._drafts[row.sequence_id] = batch.tokens[end - row.drafts : end].tolist()
                draws += zip(places[first - row.drafts : first], _after(row.sampler, drafts), strict=True)
        drawn, self._faults = sampler.draw(logits, draws) if draws else (logits.new_empty(0, 2, dtype=torch.int32), {})
        self.tokens, results = drawn[:, 0], [drawn]
        self._target_count = len(scored)
        if scored or reported:
            targets = [target for row in batch.rows for target in row.targets]
            if not all(0 <= target < logits.shape[1] for target in targets):
                raise EngineError(f"Token ids must be from 0 to {logits.shape[1] - 1}.")
            chosen = [self._upload(targets)] if targets else []
            chosen += [self.tokens.index_select(0, self._upload(reported)).long()] if reported else []
            most = max(max(row.logprobs or 0, row.target_logprobs) for row in batch.rows)
            own = self._upload(scored + [draws[index][0] for index in reported])
            results += _score(logits, own, torch.cat(chosen), min(most, logits.shape[1]))
        self._download = Download(results, self._device)

    def read(self) -> list[RowOutput]:
        drawn, *scoring = self._download.read()
        tokens, best = drawn[:, 0].tolist(), drawn[:, 1].view(np.float32)
        faults = {
            index: self._faults.get(index) or _fault_of(float(best[index]))
            for index in np.flatnonzero(~np.isfinite(best)).tolist()
        }
        if not (scoring or faults or self._drafts) and len(tokens) == len(self.rows):
            return [RowOutput((token,)) for token in tokens]
        entries = list(zip(*(column.tolist() for column in scoring), strict=True))
        scores, reports = iter(entries), iter(entries[self._target_count :])
        outputs, first = [], 0
        for row in self.rows:
            own = tokens[first : first + (row.sampler is not None) + row.drafts]
            reported = [] if row.logprobs is None else [_logprob(token, next(reports), row.logprobs) for token in own]
            scored = [_logprob(target, next(scores), row.target_logprobs) for target in row.targets]
            count = self._verified(row, own)
            fault = next((faults[index] for index in range(first, first + count) if index in faults), None)
            whole = RowOutput(tuple(own[:count]), tuple(reported[:count]), tuple(scored))
            outputs.append(whole if fault is None else RowOutput(error=fault))
            first += len(own)
        return outputs

    def _verified(self, row: Row, tokens: list[int]) -> int:
        """Count the tokens up to the first that is not the draft."""
        drafts = self._drafts.get(row.sequence_id, ())
        return next((index + 1 for index, draft in enumerate(drafts) if tokens[index] != draft), len(tokens))

    def _upload(self, values: list[int]) -> Tensor:
        return upload(np.array(values, np.int64), self._device)


def _after(given: Sampler, drafts: list[int]) -> list[Sampler]:
    sampler = given if isinstance(given, NumpySampler) else NumpySampler(given.settings, given.position)
    return [sampler := sampler.after(draft) for draft in drafts]


def _fault_of(logit: float) -> str:
    if logit == -math.inf:
        return "The model gave no chance to any token that the request allows."
    return f"The model gave a logit of {logit}. Its weights may be damaged."


def _score(logits: Tensor, places: Tensor, tokens: Tensor, alternatives: int) -> list[Tensor]:
    """Return the log-probability of each token at its row of `logits`, and the likeliest there with their ids."""
    pieces = []
    for start in range(0, len(places), SCORED_AT_ONCE):
        part = slice(start, start + SCORED_AT_ONCE)
        logprobs = logits.index_select(0, places[part]).float().log_softmax(1)
        pieces.append((logprobs.gather(1, tokens[part, None])[:, 0], *logprobs.topk(max(alternatives, 1))))
    return [torch.cat(column) for column in zip(*pieces, strict=True)]


def _logprob(token: int, entry: tuple[float, list[float], list[int]], count: int) -> TokenLogprob:
    logprob, values, ids = entry
    top = sorted(zip(ids, values, strict=True), key=lambda pair: (-pair[1], pair[0]))
    return TokenLogprob(token, logprob, tuple(top[:count]))
