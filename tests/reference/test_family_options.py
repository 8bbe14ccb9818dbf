"""Each option of each family, on a tiny checkpoint that `transformers` saves."""

import itertools
from importlib import import_module
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from infercore import LLM, SamplingParams
from tests.support.checkpoints import BOS, EOS, LLAMA, VOCABULARY, write_tokenizer
from tests.support.engines import registry_of
from tests.support.paged import paged_registry
from tests.support.reference import assert_matches, assert_scores_match, greedy

GPT2 = {"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_layer": 4, "vocab_size": VOCABULARY, "eos_token_id": EOS}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
CONFIGS = {
    "llama": LLAMA,
    "llama untied with biases": LLAMA | {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True},
    "llama with wide heads": LLAMA | {"head_dim": 32, "num_key_value_heads": 1, "hidden_act": "gelu"},
    "llama linear rotary": LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
    "llama3 rotary": LLAMA | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
    "gpt2": GPT2,
    "gpt2 unscaled": GPT2 | {"scale_attn_weights": False, "n_inner": 80, "activation_function": "relu"},
}


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_every_engine_matches_transformers_whole_and_split(tmp_path, config, monkeypatch):
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config, bos_token_id=BOS))
    for name, parameter in network.named_parameters():  # large enough that a missing bias or gain shows
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1 and name.endswith("weight")), std=0.2)
    network.save_pretrained(tmp_path, max_shard_size="100KB")
    write_tokenizer(tmp_path)
    prompts = [list(range(10, 110)), [7]]
    expected = greedy(tmp_path, prompts, 12)
    params = SamplingParams(max_tokens=12, temperature=0, logprobs=0, prompt_logprobs=0, ignore_eos=True)
    paged = {"engine": "torch", "registry": paged_registry(), "max_context": 128, "max_sequences": 2}
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples/numpy_engine/src")
    example = {"engine": "numpy", "registry": registry_of(*import_module("infercore_numpy").infercore_engines())}
    engines = [{"engine": "onnx"}, {"engine": "torch"}, {"engine": "mlx"}, paged, example]
    for engine, split in itertools.product(engines, [[4], [1, 2, 1]]):
        with LLM(tmp_path, dtype="float32", device="cpu", split=split, **engine) as llm:
            for result, own in zip(llm.generate(prompts, params), expected, strict=True):
                assert_matches(result, own)
                assert_scores_match(result, own)
