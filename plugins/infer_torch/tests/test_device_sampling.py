"""Sampling and scoring on the device give what the host gives."""

import itertools

import numpy as np
import pytest
import torch

from infercore import Row, RowOutput, SamplerSettings
from infercore.sampling import NumpySampler
from infercore_torch.kernels import reference
from infercore_torch.paged.answers import Answers
from infercore_torch.paged.sampling import draw
from tests.support.steering import steered_samplers

CONTROLS = list(itertools.product([0, 1e-5, 0.7, 2], [0, 1, 7, 5000], [1, 0.9, 0.3, 1e-9], [0, 0.05, 1]))


def on_the_host(logits, samplers):
    return [int(sampler.sample(row)[0]) for sampler, row in zip(samplers, logits.float().cpu().numpy(), strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)  # the second has many ties
@pytest.mark.parametrize("together", [True, False])
def test_every_mix_of_controls_draws_the_hosts_token(fused, dtype, together):
    samplers = [
        NumpySampler(
            SamplerSettings(
                temperature=t,
                top_k=k,
                top_p=p,
                min_p=m,
                seed=2**64 - 1 - i,
                choice=i % 3,
                vocab_size=[900, None][i % 2],
            ),
            position=i * 31,
        )
        for i, (t, k, p, m) in enumerate(CONTROLS)
    ]
    logits = (20 + 2 * torch.randn(len(samplers), 1000)).to(dtype)
    expected = on_the_host(logits, samplers)
    if together:
        assert draw(logits, samplers, fused)[0].tolist() == expected
    else:
        assert [
            int(draw(row[None], [own], reference)[0]) for row, own in zip(logits, samplers, strict=True)
        ] == expected
    assert (np.array(expected) != logits.argmax(1).cpu().numpy()).sum() > 20


def test_steered_rows_draw_the_hosts_token(fused):
    samplers = steered_samplers(1001)
    logits = 2 * torch.randn(len(samplers), 1001)
    rows = [Row(str(index), 0, 1, sampler) for index, sampler in enumerate(samplers)]
    expected = on_the_host(logits, samplers)
    assert [output.tokens[0] for output in Answers(rows, logits, fused).read()] == expected


def test_scores_and_log_probabilities_are_the_hosts(fused):
    warm = NumpySampler(SamplerSettings(temperature=1, seed=1), 5)
    rows = [
        Row("a", 0, 9),
        Row("b", 0, 4, warm, (1, 2, 3), logprobs=2, target_logprobs=4),
        Row("c", 5, 1, NumpySampler()),
        Row("d", 0, 70, None, tuple(range(70))),
        Row("e", 0, 2, NumpySampler(), (8, 9), logprobs=0),
    ]
    logits = torch.randn(sum(row.logit_count for row in rows), 100)
    rest = logits.cpu().numpy()
    for row, actual in zip(rows, Answers(rows, logits, fused).read(), strict=True):
        own, rest = rest[: row.logit_count], rest[row.logit_count :]
        expected = RowOutput.from_logits(row, own, row.sampler and int(row.sampler.sample(own)[0]))
        assert (actual.tokens, len(actual.logprobs)) == (expected.tokens, len(expected.logprobs))
        for got, wanted in zip(actual.scores + actual.logprobs, expected.scores + expected.logprobs, strict=True):
            flat = [np.ravel([(each.token, each.logprob), *each.top]) for each in (got, wanted)]
            assert flat[0] == pytest.approx(flat[1], abs=1e-5)


@pytest.mark.parametrize("settings", [SamplerSettings(), SamplerSettings(temperature=1, top_k=5, top_p=0.5)])
@pytest.mark.parametrize("logit", [torch.nan, torch.inf])
def test_a_broken_logit_is_an_error_and_reads_nothing_out_of_bounds(kernel_device, settings, logit):
    logits = torch.zeros(1, 50, device=kernel_device)
    logits[0, 7] = logit
    answers = Answers([Row("a", 0, 1, NumpySampler(settings))], logits, reference)
    assert 0 <= int(answers.tokens) < 50
    assert f"logit of {logit}" in answers.read()[0].error
