"""What `transformers` says."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from tests.support.families import auto_class

TOLERANCE = 1e-3


def greedy(model, prompts, count):
    """For each prompt of token ids: `count` greedy tokens in float32, their log-probabilities, and the prompt's own."""
    network = (
        auto_class(AutoConfig.from_pretrained(model).model_type).from_pretrained(model, dtype=torch.float32).eval()
    )
    network.generation_config = GenerationConfig(
        do_sample=False, max_new_tokens=count, pad_token_id=0, output_logits=True, return_dict_in_generate=True
    )
    expected = []
    with torch.inference_mode():
        for prompt in prompts:
            ids = torch.tensor([prompt])
            generated = network.generate(ids, attention_mask=torch.ones_like(ids))
            tokens = generated.sequences[0].tolist()
            rows = torch.cat([network(ids).logits[0, :-1], *generated.logits]).log_softmax(-1)
            scores = [float(row[token]) for row, token in zip(rows, tokens[1:], strict=True)]
            expected.append((tuple(tokens[len(prompt) :]), scores[len(prompt) - 1 :], scores[: len(prompt) - 1]))
    return expected


def scores(model, texts, dtype):
    """The log-probability of every token but each text's first, in one array."""
    network = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).eval()
    with torch.inference_mode():
        rows = [network(torch.tensor([text])).logits[0].float().log_softmax(-1) for text in texts]
    return np.array(
        [float(row[i, token]) for row, text in zip(rows, texts, strict=True) for i, token in enumerate(text[1:])]
    )


def assert_matches(result, expected):
    tokens, logprobs, _ = expected
    assert result.tokens == tokens
    assert [each.logprob for each in result.logprobs] == pytest.approx(logprobs, abs=TOLERANCE)


def assert_scores_match(result, expected):
    assert [each.logprob for each in result.prompt_logprobs] == pytest.approx(expected[2], abs=TOLERANCE)
