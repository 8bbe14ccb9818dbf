"""This needs no `transformers`, so it also runs on the older ONNX Runtime that Python 3.10 gets."""

import pytest

from infercore import LLM, SamplingParams
from tests.support.checkpoints import write_checkpoint


def test_a_window_sees_exactly_its_size_in_prefill_and_in_decoding(tmp_path):
    model = write_checkpoint(tmp_path, model_type="mistral", sliding_window=4, num_hidden_layers=1)
    with LLM(model, engine="onnx", dtype="float32") as llm:

        def score(prompt):
            return (
                llm.generate(prompt, SamplingParams(max_tokens=1, logprobs=0, ignore_eos=True))[0].logprobs[0].logprob
            )

        for _ in range(2):  # the second time, all but the last position is cached
            plain, outside, inside = score([1, 2, 3, 4, 5]), score([9, 2, 3, 4, 5]), score([1, 9, 3, 4, 5])
            assert outside == pytest.approx(plain, abs=1e-5) != inside
