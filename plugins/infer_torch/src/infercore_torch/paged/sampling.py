"""Sampling on the device. It draws the token that the core's sampler would, and waits only for logit processors."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from infercore import EngineError, Sampler, SamplerSettings
from infercore.sampling import NumpySampler, Steering, noise_key
from infercore_torch.kernels import Kernels
from infercore_torch.paged.steering import steer
from infercore_torch.paged.transfers import upload

ROWS_AT_ONCE = 64
BYTES_PER_LOGIT = 44
"""Bounds the temporaries of sampling, most of which are the sort's."""


def draw(logits: Tensor, samplers: Sequence[Sampler], kernels: Kernels) -> tuple[Tensor, Tensor, dict[int, str]]:
    """Return each row's token, and its greatest logit, which is finite unless no token can be drawn.

    The dict says why for rows that the host failed to sample.
    """
    faults: dict[int, str] = {}
    sizes = [min(sampler.settings.vocab_size or logits.shape[1], logits.shape[1]) for sampler in samplers]
    logits = logits[:, : max(sizes)]
    if min(sizes) < max(sizes):
        is_padding = torch.arange(max(sizes), device=logits.device) >= upload(np.array(sizes), logits.device)[:, None]
        logits = logits.masked_fill(is_padding, -torch.inf)
    best, tokens = logits.max(1)
    if steered := {index: _steering(each) for index, each in enumerate(samplers) if each.is_steered}:
        on_device = [(index, steering) for index, steering in steered.items() if steering is not None]
        for start in range(0, len(on_device), ROWS_AT_ONCE):
            part = dict(on_device[start : start + ROWS_AT_ONCE])
            rows = upload(np.array(list(part), np.int64), logits.device)
            own = steer(logits.index_select(0, rows).float().contiguous(), list(part.values()))
            greatest, chosen = _draw_steered(own, [samplers[index] for index in part], kernels)
            tokens.index_copy_(0, rows, chosen)
            best.index_copy_(0, rows, best.index_select(0, rows).masked_fill_(greatest == -torch.inf, -torch.inf))
        if hosted := [index for index, steering in steered.items() if steering is None]:
            rows = upload(np.array(hosted, np.int64), logits.device)
            on_host = logits.index_select(0, rows).float().cpu().numpy()
            drawn = np.zeros(len(hosted), np.int64)
            for place, index in enumerate(hosted):
                try:
                    drawn[place] = samplers[index].sample(on_host[place]).item()
                except EngineError as error:
                    faults[index], best[index] = str(error), torch.nan
            tokens.index_copy_(0, rows, upload(drawn, logits.device))
    warm = [index for index, each in enumerate(samplers) if not (each.settings.is_greedy or each.is_steered)]
    for start in range(0, len(warm), ROWS_AT_ONCE):
        _redraw(tokens, logits, best, {index: samplers[index] for index in warm[start : start + ROWS_AT_ONCE]}, kernels)
    return tokens, best, faults


def _steering(sampler: Sampler) -> Steering | None:
    """Return a sampler's steering, unless only the host can apply it."""
    steering = sampler.steering if isinstance(sampler, NumpySampler) else None
    return None if steering is None or steering.processors else steering


def _draw_steered(logits: Tensor, samplers: list[Sampler], kernels: Kernels) -> tuple[Tensor, Tensor]:
    """Return each row's greatest logit, and its token."""
    best, tokens = logits.max(1)
    if warm := [index for index, each in enumerate(samplers) if not each.settings.is_greedy]:
        _redraw(tokens, logits, best, {index: samplers[index] for index in warm}, kernels)
    return best, tokens


def _redraw(tokens: Tensor, logits: Tensor, best: Tensor, samplers: dict[int, Sampler], kernels: Kernels) -> None:
    """Replace the greedy `tokens` of the rows that have these samplers."""
    rows = upload(np.array(list(samplers), np.int64), logits.device)
    shifted = logits.index_select(0, rows).float() - best.index_select(0, rows)[:, None]
    tokens.index_copy_(0, rows, _draw_warm(shifted, list(samplers.values()), kernels))


def _draw_warm(shifted: Tensor, samplers: list[Sampler], kernels: Kernels) -> Tensor:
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
    return kernels.perturb(scaled, floors.clone(), upload(np.array(keys, np.int64), shifted.device)).argmax(1)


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
