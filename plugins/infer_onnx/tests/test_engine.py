import numpy as np
import onnxruntime
import pytest

from infercore import LLM, ConfigError, EngineError, ModelError, RequestError, SamplingParams
from infercore.testing.checkpoint import write_hybrid
from infercore_onnx import decoder, session
from infercore_onnx.decoder import Decoder
from tests.support.checkpoints import VOCABULARY, edit_json, write_checkpoint

GREEDY = SamplingParams(max_tokens=24, ignore_eos=True)
PROMPTS = [f"{index} words " * (1 + index * 7) for index in range(12)]


def load(model, **options):
    return LLM(model, **{"engine": "onnx", "quantize": "none", "threads": 1, **options})


def tokens(llm, prompts, params=GREEDY):
    return [result.tokens for result in llm.generate(prompts, params)]


@pytest.mark.slow
@pytest.mark.parametrize("params", [GREEDY, SamplingParams(max_tokens=24, seed=3, top_p=0.9, ignore_eos=True)])
@pytest.mark.parametrize("options", [{}, {"split": [1, 2, 1]}, {"max_sequences": 5}, {"memory": "3MB"}])
def test_placement_does_not_change_the_answer(tiny_llama, options, params):
    """The longest prompts outgrow the cache's first capacity while the others are in it."""
    with load(tiny_llama, max_sequences=1) as llm:
        expected = tokens(llm, PROMPTS, params)
    with load(tiny_llama, **options) as llm:
        assert tokens(llm, PROMPTS, params) == expected
        assert tokens(llm, PROMPTS[::-1], params) == expected[::-1]


def test_decoding_is_batched_and_computes_only_the_logits_it_needs(tiny_llama, monkeypatch):
    calls, run = [], Decoder.run

    def spy(self, rows, inputs, wanted):
        calls.append((len(rows), len(inputs["hidden"]), len(wanted)))
        return run(self, rows, inputs, wanted)

    monkeypatch.setattr(Decoder, "run", spy)
    with load(tiny_llama) as llm:
        llm.generate([[1] * 300], SamplingParams(max_tokens=1))
        llm.generate([[token] for token in range(2, 10)], GREEDY)
    assert calls == [(1, 256, 0), (1, 44, 1)] + [(8, 8, 8)] * 24


@pytest.mark.parametrize(("quantize", "bound"), [("int8", 0.1), ("int4", 1.0)])
def test_quantised_scores_stay_near_float32_whole_or_split(tiny_llama, quantize, bound):
    def scores(**options):
        with load(tiny_llama, **options) as llm:
            (result,) = llm.generate(PROMPTS[2], SamplingParams(max_tokens=0, prompt_logprobs=0))
        return np.array([score.logprob for score in result.prompt_logprobs])

    exact, whole = scores(), scores(quantize=quantize)
    assert 0 < np.abs(whole - exact).mean() < bound < exact.std()
    assert scores(quantize=quantize, split=[3, 1]) == pytest.approx(whole, abs=1e-5)


def test_padding_ids_are_never_sampled(tmp_path):
    with load(write_checkpoint(tmp_path, vocab_size=1024)) as llm:
        for temperature in (0, 5):
            (sampled,) = tokens(llm, "hi", SamplingParams(max_tokens=200, temperature=temperature, ignore_eos=True))
            assert max(sampled) < VOCABULARY


def test_the_generation_config_gives_end_tokens_and_defaults(tmp_path):
    with load(write_checkpoint(tmp_path)) as llm:
        (sampled,) = tokens(llm, "hi", SamplingParams(max_tokens=24, seed=1, temperature=2, top_k=50, ignore_eos=True))
    defaults = {"do_sample": True, "temperature": 2, "top_k": 50, "eos_token_id": [300, sampled[9]]}
    edit_json(tmp_path / "generation_config.json", **defaults)
    with load(tmp_path) as llm:
        assert tokens(llm, "hi", SamplingParams(seed=1)) == [sampled[: sampled.index(sampled[9])]]


def test_a_head_size_that_the_kernel_lacks_is_refused(tmp_path):
    with pytest.raises(ModelError, match="head size"):
        load(write_checkpoint(tmp_path, num_attention_heads=8))


def test_a_hybrid_is_refused_by_name(tmp_path):
    with pytest.raises(ModelError, match="gated_delta_net, which the onnx engine lacks"):
        load(write_hybrid(tmp_path))


def test_a_device_must_be_installed(tiny_llama):
    with pytest.raises(ConfigError, match="no device 'abacus' here"):
        load(tiny_llama, device="abacus")


def test_a_device_that_does_not_start_is_an_error_and_not_the_cpu(tiny_llama, monkeypatch):
    asked, real = [], onnxruntime.InferenceSession

    def falls_back(path, options, providers, **rest):
        asked.extend(providers)
        return real(path, options, providers=["CPUExecutionProvider"])

    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    monkeypatch.setattr(onnxruntime, "InferenceSession", falls_back)
    with pytest.raises(EngineError, match="could not start CUDAExecutionProvider"):
        load(tiny_llama, device="cuda:1")
    assert asked[0] == ("CUDAExecutionProvider", {"device_id": "1"})


@pytest.mark.parametrize("device", ["cpu", "cuda", "dml", "coreml"])
def test_a_device_other_than_the_cpu_gets_a_warning(tiny_llama, monkeypatch, caplog, device):
    monkeypatch.setattr(session, "providers", lambda: {device: "CPUExecutionProvider"})
    with load(tiny_llama, device=device):
        assert ("--engine torch" in caplog.text) == (device != "cpu")


def test_a_token_that_the_model_has_no_row_for_is_refused_before_it_is_batched(tmp_path):
    with load(write_checkpoint(tmp_path, vocab_size=VOCABULARY - 1)) as llm, pytest.raises(RequestError, match="257"):
        llm.generate("the end </s>")


def test_a_device_that_copies_its_inputs_when_they_are_bound_gets_the_same_answer(tiny_llama, monkeypatch):
    with load(tiny_llama) as llm:
        expected = tokens(llm, PROMPTS[:3])
    copies, bind = [], decoder._bind

    def bind_a_copy(method, name, array):
        copies.append(array.copy() if method.__name__ == "bind_input" else array)
        bind(method, name, copies[-1])

    monkeypatch.setattr(decoder, "_bind", bind_a_copy)
    monkeypatch.setattr(onnxruntime.InferenceSession, "get_providers", lambda _: ["Other", "CPUExecutionProvider"])
    with load(tiny_llama, max_context=256) as llm:
        assert tokens(llm, PROMPTS[:3]) == expected
