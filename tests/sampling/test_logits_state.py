from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from infercore import SamplerSettings, SamplingParams
from infercore.frontend.constraints.lexicon import Lexicon
from infercore.frontend.logits_state import LogitsRules, LogitsState
from infercore.sampling import NumpySampler, Steering
from infercore.sampling.dry import dry_penalties

SIZE, END, PROMPT = 301, 2, [5, 1, 5, 7]
ADVANCING = {
    "repetition_penalty": st.sampled_from([0.7, 1.3]),
    "presence_penalty": st.sampled_from([-0.3, 0.1]),
    "frequency_penalty": st.sampled_from([-0.1, 0.7]),
    "logit_bias": st.just({1: 0.3, 9: -2.0}),
    "banned_token_ids": st.sampled_from([[3, 300], list(range(8, SIZE)), list(range(9, SIZE, 2))]),
}
ANSWERS = st.lists(st.integers(0, 7), max_size=12)


def start(params):
    rules = LogitsRules(
        params=params,
        vocab_size=SIZE,
        end_ids=frozenset([END]),
        lexicon=Lexicon([b"x"] * SIZE),
        biased=np.fromiter(params.logit_bias, np.uint32),
        biases=np.fromiter(params.logit_bias.values(), np.float32),
        permitted=~np.isin(np.arange(SIZE), params.banned_token_ids) if params.banned_token_ids else None,
        bad_words=None,
        breakers=frozenset(),
        matcher=None,
        processors={},
    )
    return LogitsState(rules, PROMPT)


def from_scratch(logits, params, answer):
    logits, text, penalty = logits.copy(), PROMPT + answer, np.float32(params.repetition_penalty or 1)
    for token in set(text):
        logits[token] = logits[token] / penalty if logits[token] > 0 else logits[token] * penalty
    for token, bias in params.logit_bias.items():
        logits[token] += np.float32(bias)
    taken = Counter(
        {token: params.presence_penalty + params.frequency_penalty * answer.count(token) for token in answer}
    )
    taken.update(dry_penalties(text, params.dry_multiplier, params.dry_base, params.dry_allowed_length, (), len(text)))
    for token, amount in taken.items():
        logits[token] -= np.float32(amount)
    logits[[*params.banned_token_ids, *[END] * (len(answer) < params.min_tokens)]] = -np.inf
    return logits


@given(
    st.fixed_dictionaries({}, optional=ADVANCING | {"dry_multiplier": st.just(0.8), "min_tokens": st.just(3)}), ANSWERS
)
def test_steering_kept_up_token_by_token_equals_steering_from_the_whole_text(controls, answer):
    params = SamplingParams(**controls)
    state = start(params)
    for length, token in enumerate(answer):
        logits = np.random.default_rng(length).normal(0, 1, SIZE).astype(np.float32)
        logits[:10] += 2
        expected = from_scratch(logits, params, answer[:length])
        assert (state.steering or Steering()).apply(logits, 4).tolist() == expected.tolist()
        assert NumpySampler(steering=state.steering).sample(logits) == expected.argmax()
        state.copy().accept(6)
        state.accept(token)


@given(st.fixed_dictionaries({}, optional=ADVANCING), ANSWERS)
def test_a_stage_that_advances_a_sampler_itself_gets_what_the_head_node_would_send(controls, answer):
    state, settings = start(SamplingParams(**controls)), SamplerSettings()
    sampler = NumpySampler(settings, 0, state.steering and Steering.from_bytes(state.steering.to_bytes(), SIZE, {}))
    for position, token in enumerate(answer, 1):
        state.accept(token)
        sampler = sampler.after(token)
        assert sampler == NumpySampler(settings, position, state.steering)
        assert not controls or sampler.steering.to_bytes() == state.steering.to_bytes()


def test_steerings_after_different_tokens_differ():
    steering = start(SamplingParams(presence_penalty=1)).steering
    assert len({steering, steering.after(1), steering.after(1), steering.after(3)}) == 3


@pytest.mark.parametrize("control", [{"dry_multiplier": 1}, {"logit_processors": {"any": 1}}, {"min_tokens": 1}])
def test_a_steering_that_needs_the_head_node_does_not_advance(control):
    steering = Steering.from_bytes(start(SamplingParams(**control)).steering.to_bytes(), SIZE, {})
    assert not steering.advances
    with pytest.raises(ValueError, match="does not advance"):
        steering.after(1)


def test_min_tokens_is_no_obstacle_once_it_is_reached():
    alone, penalised = start(SamplingParams(min_tokens=1)), start(SamplingParams(min_tokens=1, presence_penalty=1))
    alone.accept(4)
    penalised.accept(4)
    assert alone.steering is None
    assert penalised.steering.advances
