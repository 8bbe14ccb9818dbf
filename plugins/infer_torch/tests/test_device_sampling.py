"""Sampling and scoring on the device give what the host gives."""

import itertools

import numpy as np
import pytest
import torch

from infercore import Batch, Row, RowOutput, SamplerSettings, Shard
from infercore.sampling import NumpySampler, Steering
from infercore_torch.kernels import reference
from infercore_torch.paged.answers import Answers
from infercore_torch.paged.sampling import DeviceSampler
from tests.support.steering import steered_samplers

CONTROLS = list(itertools.product([0, 1e-5, 0.7, 2], [0, 1, 7, 5000], [1, 0.9, 0.3, 1e-9], [0, 0.05, 1]))


@pytest.fixture(params=["one kernel", "sorting"])
def on_device(request, fused, kernel_device):
    from infercore_torch.proven.sorting import SortingSampler

    return (SortingSampler if request.param == "sorting" else DeviceSampler)(fused, torch.device(kernel_device))


def on_the_host(logits, samplers):
    return [int(sampler.sample(row)[0]) for sampler, row in zip(samplers, logits.float().cpu().numpy(), strict=True)]


def answers(rows, logits, device_sampler, tokens=None):
    tokens = np.zeros(sum(row.length for row in rows), np.int64) if tokens is None else np.array(tokens)
    batch = Batch(Shard("m", 0, 0, 1), tuple(rows), tokens)
    return Answers(batch, logits, range(len(logits)), device_sampler)


def on_the_device(logits, samplers, device_sampler):
    rows = [Row(str(index), 0, 1, sampler) for index, sampler in enumerate(samplers)]
    return [output.tokens[0] for output in answers(rows, logits, device_sampler).read()]


def each_mix(controls, size):
    return [
        NumpySampler(
            SamplerSettings(
                temperature=t,
                top_k=k,
                top_p=p,
                min_p=m,
                seed=2**64 - 1 - i,
                choice=i % 3,
                vocab_size=[size, None][i % 2],
            ),
            position=i * 31,
        )
        for i, (t, k, p, m) in enumerate(controls)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=str)  # the second has many ties
def test_every_mix_of_controls_draws_the_hosts_token(on_device, precision):
    samplers = each_mix(CONTROLS, 900)
    logits = (20 + 2 * torch.randn(len(samplers), 1000)).to(precision).float()
    expected = on_the_host(logits, samplers)
    assert (
        on_the_device(logits, samplers, on_device)
        == on_the_device(logits, samplers, DeviceSampler(reference, logits.device))
        == expected
    )
    assert (np.array(expected) != logits.argmax(1).cpu().numpy()).sum() > 20


@pytest.mark.slow
@pytest.mark.parametrize("spread", [0.05, 3], ids=["flat", "peaked"])
def test_a_real_vocabulary_draws_the_hosts_token(on_device, dtype, device, spread):
    """Top-k's greatest then share lanes, and top-p refuses several winners."""
    controls = list(itertools.product([0.7], [0, 40, 300, 9000], [1, 0.9, 0.05], [0]))
    samplers = each_mix(controls * (20 if device == "cuda" else 1), 17_000)
    logits = (spread * torch.randn(len(samplers), 128_256 if device == "cuda" else 20_000)).to(dtype)
    logits[::2, ::8192] = logits.max()
    assert on_the_device(logits, samplers, on_device) == on_the_host(logits, samplers)


def test_top_k_keeps_just_so_many_when_they_share_a_lane(on_device):
    logits = torch.randn(1, 3 * 8192).repeat(24, 1)
    logits[:, [5, 8197, 16389, 9, 8201, 11]] = torch.tensor([20.0, 19, 18, 17, 16, 15])
    samplers = each_mix([(1000, 5, 1, 0)] * 24, None)
    assert set(on_the_device(logits, samplers, on_device)) == {5, 8197, 16389, 9, 8201}


@pytest.mark.parametrize("size", [1001, 3000])  # half of the second is more than the kernel penalises at once
def test_steered_rows_draw_the_hosts_token(on_device, size):
    samplers = steered_samplers(size)
    logits = 2 * torch.randn(len(samplers), size)
    expected = on_the_host(logits, samplers)
    assert (
        on_the_device(logits, samplers, on_device)
        == on_the_device(logits, samplers, DeviceSampler(reference, logits.device))
        == expected
    )


@pytest.mark.parametrize("right", [0, 2, 4])
def test_drafts_are_kept_as_far_as_single_steps_would_draw_them(on_device, right):
    steering = Steering(repetition_penalty=2, frequency_penalty=1, advances=True)
    first = sampler = NumpySampler(SamplerSettings(temperature=1, top_p=0.9, seed=4), 9, steering)
    logits, tokens = torch.randn(1, 20).repeat(6, 1), []
    logits[right + 1 : 5] = torch.nan  # what follows a wrong draft does not count
    for _ in range(right + 1):
        tokens += on_the_host(logits[:1], [sampler])
        sampler = sampler.after(tokens[-1])
    drafts = [*tokens[:-1], *[(tokens[-1] + 1) % 20] * (4 - right)]
    rows = [Row("a", 8, 5, first, logprobs=1, drafts=4), Row("b", 0, 1, NumpySampler(), logprobs=0)]
    drafted, plain = answers(rows, logits, on_device, [0, *drafts, 0]).read()
    assert list(drafted.tokens) == [each.token for each in drafted.logprobs] == tokens
    assert plain.logprobs[0].logprob == pytest.approx(float(logits[5].log_softmax(0).max()), abs=1e-5)


def test_scores_and_log_probabilities_are_the_hosts(on_device):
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
    for row, actual in zip(rows, answers(rows, logits, on_device).read(), strict=True):
        own, rest = rest[: row.logit_count], rest[row.logit_count :]
        expected = RowOutput.from_logits(row, own, row.sampler and int(row.sampler.sample(own)[0]))
        assert (actual.tokens, len(actual.logprobs)) == (expected.tokens, len(expected.logprobs))
        for got, wanted in zip(actual.scores + actual.logprobs, expected.scores + expected.logprobs, strict=True):
            flat = [np.ravel([(each.token, each.logprob), *each.top]) for each in (got, wanted)]
            assert flat[0] == pytest.approx(flat[1], abs=1e-5)


@pytest.mark.parametrize("settings", [SamplerSettings(), SamplerSettings(temperature=1, top_k=5, top_p=0.5)])
@pytest.mark.parametrize("logit", [torch.nan, torch.inf])
def test_a_broken_logit_is_an_error_and_reads_nothing_out_of_bounds(on_device, settings, logit):
    logits = torch.zeros(1, 50)
    logits[0, 7] = logit
    broken = answers([Row("a", 0, 1, NumpySampler(settings))], logits, on_device)
    assert 0 <= int(broken.tokens) < 50
    assert f"logit of {logit}" in broken.read()[0].error
