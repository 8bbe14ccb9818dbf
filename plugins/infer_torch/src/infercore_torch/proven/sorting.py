"""Sampling with torch's own operators, behind the graph. Top-k and top-p sort the vocabulary."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from infercore import Sampler, SamplerSettings
from infercore.sampling import NumpySampler, noise_key
from infercore_torch.paged.graphs import Step
from infercore_torch.paged.sampling import DeviceSampler
from infercore_torch.paged.transfers import upload
from infercore_torch.proven.noise import perturb
from infercore_torch.proven.steering import steer

ROWS_AT_ONCE = 64
BYTES_PER_LOGIT = 44
"""Bounds the temporaries of sampling, most of which are the sort's."""


class SortingSampler(DeviceSampler):
    def capture(self, results: Sequence[Tensor], record: Callable[[Step], Step]) -> None:
        """Its operators differ from step to step, so it has no graphs."""

    def draw_all(self, logits: Tensor, draws: Sequence[tuple[int, NumpySampler]]) -> Tensor:
        if (rows := [row for row, _ in draws]) != list(range(len(logits))):
            logits = logits.index_select(0, upload(np.array(rows, np.int64), logits.device))
        tokens, best = _draw(logits, [sampler for _, sampler in draws])
        return torch.stack((tokens.int(), best.float().view(torch.int32)), 1)


def _draw(logits: Tensor, samplers: Sequence[NumpySampler]) -> tuple[Tensor, Tensor]:
    """Return each row's token, and its greatest logit, which is finite unless no token can be drawn."""
    sizes = [min(sampler.settings.vocab_size or logits.shape[1], logits.shape[1]) for sampler in samplers]
    logits = logits[:, : max(sizes)]
    if min(sizes) < max(sizes):
        is_padding = torch.arange(max(sizes), device=logits.device) >= upload(np.array(sizes), logits.device)[:, None]
        logits = logits.masked_fill(is_padding, -torch.inf)
    best, tokens = logits.max(1)
    steered = [(index, each.steering) for index, each in enumerate(samplers) if each.steering is not None]
    for start in range(0, len(steered), ROWS_AT_ONCE):
        part = dict(steered[start : start + ROWS_AT_ONCE])
        rows = upload(np.array(list(part), np.int64), logits.device)
        own = steer(logits.index_select(0, rows).float().contiguous(), list(part.values()))
        greatest, chosen = _draw_steered(own, [samplers[index] for index in part])
        tokens.index_copy_(0, rows, chosen)
        best.index_copy_(0, rows, best.index_select(0, rows).masked_fill_(greatest == -torch.inf, -torch.inf))
    warm = [index for index, each in enumerate(samplers) if not (each.settings.is_greedy or each.is_steered)]
    for start in range(0, len(warm), ROWS_AT_ONCE):
        _redraw(tokens, logits, best, {index: samplers[index] for index in warm[start : start + ROWS_AT_ONCE]})
    return tokens, best


def _draw_steered(logits: Tensor, samplers: list[Sampler]) -> tuple[Tensor, Tensor]:
    """Return each row's greatest logit, and its token."""
    best, tokens = logits.max(1)
    if warm := [index for index, each in enumerate(samplers) if not each.settings.is_greedy]:
        _redraw(tokens, logits, best, {index: samplers[index] for index in warm})
    return best, tokens


def _redraw(tokens: Tensor, logits: Tensor, best: Tensor, samplers: dict[int, Sampler]) -> None:
    """Replace the greedy `tokens` of the rows that have these samplers."""
    rows = upload(np.array(list(samplers), np.int64), logits.device)
    shifted = logits.index_select(0, rows).float() - best.index_select(0, rows)[:, None]
    tokens.index_copy_(0, rows, _draw_warm(shifted, list(samplers.values())))


def _draw_warm(shifted: Tensor, samplers: list[Sampler]) -> Tensor:
    settings = [sampler.settings for sampler in samplers]
    keys = [
        noise_key(each.seed, each.choice, sampler.position) for each, sampler in zip(settings, samplers, strict=True)
    ]
    controls = [(each.temperature, math.log(each.min_p) if each.min_p > 0 else -math.inf) for each in settings]
    temperatures, floors = upload(np.array(controls, np.float32).T.copy(), shifted.device)
    scaled = shifted.div_(temperatures[:, None])
    if any(each.top_p < 1 or 0 < each.top_k < scaled.shape[1] for each in settings):
        floors = torch.maximum(floors, _rank_floors(scaled, settings))
    # The clone is aligned wherever `floors` began, so the kernel is compiled only once.
    return perturb(scaled, floors.clone(), upload(np.array(keys, np.int64), shifted.device)).argmax(1)


def _rank_floors(scaled: Tensor, settings: list[SamplerSettings]) -> Tensor:
    """The least logit that top-k and then top-p keep."""
    size = scaled.shape[1]
    last_ranks = np.array([[(each.top_k if 0 < each.top_k < size else size) - 1] for each in settings], np.int64)
    top_p = upload(np.array([[each.top_p] for each in settings], np.float64), scaled.device)
    ranked = scaled.sort(1, descending=True).values
    floors = ranked.gather(1, upload(last_ranks, scaled.device))
    if all(each.top_p >= 1 for each in settings):
        return floors[:, 0]
    mass = ranked.exp().masked_fill_(ranked < floors, 0).cumsum(1, dtype=torch.float64)
    reached = torch.searchsorted(mass, top_p * mass[:, -1:]).clamp_(max=size - 1)
    return torch.where(top_p < 1, ranked.gather(1, reached), floors)[:, 0]
