"""`--kv-cache int8`."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from infercore import LLM, ConfigError, EngineError, SamplingParams
from infercore.llm import EngineFactory
from infercore.testing.rig import rigged
from infercore_native.structures import PAGE
from plugins.infer_native.tests.calls import logits_of
from plugins.infer_native.tests.test_native_features import TEXT, write_config
from tests.support.checkpoints import write_checkpoint
from tests.support.cluster import Cluster

INT8 = {"quantize": "none", "kv_cache": "int8"}  # so that nothing else is rounded


def assert_errs_less_than_int8_weights(instructions, model, **options):
    exact, usual = (logits_of(instructions, model, TEXT, [], {"quantize": each} | options) for each in ("none", "int8"))
    whole = logits_of(instructions, model, TEXT, [], INT8 | {"threads": 1} | options)
    cut = logits_of(instructions, model, TEXT, [1, 3, 10, 140, 141, 520, 521], INT8 | {"threads": 3} | options)
    np.testing.assert_array_equal(cut, whole)
    assert 0 < np.median(np.abs(whole - exact)) < np.median(np.abs(usual - exact))


@pytest.mark.parametrize("kind", ["shared KV", "sinks", "latent", "ragged latent"])
def test_it_is_near_floats_and_neither_the_batch_nor_the_threads_change_a_bit(tmp_path, kind, instructions):
    assert_errs_less_than_int8_weights(instructions, write_config(tmp_path, kind), random_weights=True)


def test_a_huge_channel_of_the_keys_does_not_drown_the_others(tmp_path):
    """Qwen2's biases make such channels, in the pairs that RoPE hardly turns."""
    sizes = {"hidden_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
    tensors = load_file(path := write_checkpoint(tmp_path, attention_bias=True, **sizes) / "model.safetensors")
    tensors["model.layers.0.self_attn.k_proj.bias"][63] = 40
    save_file(tensors, path)
    assert_errs_less_than_int8_weights("best", tmp_path)


def test_it_takes_half_the_memory_and_as_much_as_the_costs_say(tmp_path):
    write_checkpoint(tmp_path, hidden_size=128, num_attention_heads=2, num_key_value_heads=1)
    used = {}
    for kv_cache in (None, "int8"):
        with rigged(factory := EngineFactory(tmp_path, engine="native", kv_cache=kv_cache), factory.whole) as rig:
            rig.infer("a", TEXT[: 2 * PAGE])
            used[kv_cache] = rig.stage.engine._decoder.cache.used_bytes
            assert used[kv_cache] == 2 * PAGE * sum(layer.token_bytes for layer in rig.wait(factory.estimate()).layers)
    assert used["int8"] / used[None] == (128 + 4) / 256


def test_a_damaged_key_is_an_error_and_not_a_wrong_answer(tmp_path):
    tensors = load_file(path := write_checkpoint(tmp_path) / "model.safetensors")
    tensors["model.layers.0.self_attn.k_proj.weight"][3, 5] = np.nan
    save_file(tensors, path)
    with LLM(tmp_path, engine="native", **INT8) as llm, pytest.raises(EngineError, match="damaged"):
        llm.generate("ab", SamplingParams(max_tokens=1))


@pytest.mark.slow
def test_nodes_are_told(tiny_llama):
    params = SamplingParams(max_tokens=4, temperature=0, logprobs=0, ignore_eos=True)

    def logprobs(**options):
        with LLM(tiny_llama, engine="native", speculate=False, **options) as llm:
            return [each.logprob for each in llm.generate("Hello", params)[0].logprobs]

    with Cluster() as cluster:
        peers = [cluster.node("a", "--engine", "native", "--model", tiny_llama).address]
        assert logprobs(**INT8, peers=peers, split=[1, 3]) == logprobs(**INT8) != logprobs(quantize="none")


def test_it_is_honoured_or_refused(tiny_llama):
    with pytest.raises(ConfigError, match=r"onnx engine has no KV cache in 'int8'\. Leave out --kv-cache"):
        LLM(tiny_llama, engine="onnx", kv_cache="int8")
    with pytest.raises(ConfigError, match=r"native engine has no KV cache in 'fp8'\. It has: int8"):
        LLM(tiny_llama, kv_cache="fp8")
