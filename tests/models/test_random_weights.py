import numpy as np
import pytest

from infercore import LLM, ModelError, RequestError, SamplingParams
from infercore.models import Checkpoint
from tests.support.checkpoints import LLAMA, edit_json
from tests.support.quantized import FORMATS

GPT2 = {"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_layer": 2, "vocab_size": 300}


@pytest.mark.parametrize("config", [LLAMA, GPT2], ids=["llama", "gpt2"])
def test_a_config_alone_runs_the_same_way_each_time_whole_or_split(tmp_path, config):
    edit_json(tmp_path / "config.json", **config)
    layers, answers = Checkpoint(str(tmp_path)).spec.n_layers, []
    for split in ([layers], [1, layers - 1]):
        with LLM(tmp_path, engine="onnx", quantize="none", random_weights=True, split=split) as llm:
            answers += llm.generate("5 17", SamplingParams(max_tokens=4, seed=1, logprobs=0))
            with pytest.raises(RequestError, match="token ids"):
                llm.generate("hello")
    assert answers[0].text == answers[1].text == "".join(f" {token}" for token in answers[0].tokens)
    assert answers[0].logprobs[0].logprob == pytest.approx(answers[1].logprobs[0].logprob, abs=1e-5)
    with pytest.raises(ModelError, match=r"no tokenizer\.json"):
        LLM(tmp_path)


def test_each_matrix_differs_and_a_tied_head_is_the_embedding(tiny_llama):
    checkpoint = Checkpoint(str(tiny_llama), random_weights=True)
    weights = checkpoint.weights
    np.testing.assert_array_equal(weights.read("head").weight, weights.embedding())
    assert (weights.read("qkv", 0).weight != weights.read("qkv", 1).weight).mean() > 0.99
    assert checkpoint.revision != Checkpoint(str(tiny_llama)).revision


@pytest.mark.parametrize("name", ["awq", "gptq", "gptq int8"])
def test_a_quantised_config_gets_blocks_of_its_format(tmp_path, name):
    edit_json(tmp_path / "config.json", **LLAMA, quantization_config=FORMATS[name].section)
    weights = Checkpoint(str(tmp_path), random_weights=True).weights
    (part,), floats = weights.blocks("mlp_in", 1), weights.read("mlp_in", 1).weight
    assert (part.format.name, weights.blocks("head")[0].format.name) == (FORMATS[name].kept_as, "F16")
    np.testing.assert_array_equal(part[5:9].codes().floats(), floats[5:9])
    assert floats.std() == pytest.approx(0.02, rel=0.1)
