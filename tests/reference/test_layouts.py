"""Unusual folders, against what `transformers` makes of them."""

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from infercore import LLM, SamplingParams
from infercore.models import Checkpoint
from tests.support import layouts, reference
from tests.support.checkpoints import edit_json
from tests.support.families import CASES, save_random

pytestmark = pytest.mark.slow

ONLY_MLX_LM = (layouts.stale_index, layouts.no_index)


@pytest.mark.parametrize(
    "layout", [layouts.own_head, *(each for each in layouts.SAME_MODEL if each not in ONLY_MLX_LM)]
)
def test_the_same_tensors_are_read(tmp_path, layout):
    folder = layouts.laid_out(tmp_path, layout)
    network, ours = AutoModelForCausalLM.from_pretrained(folder), Checkpoint(str(folder))
    modules = {"embedding": network.model.embed_tokens, "final_norm": network.model.norm, "head": network.lm_head}
    for name, module in modules.items():
        assert np.array_equal(ours.weights.read(name).weight, module.weight.detach())
    is_tied = network.lm_head.weight is network.model.embed_tokens.weight
    assert (ours.spec.names.head == ours.spec.names.embedding) == is_tied


@pytest.mark.parametrize("engine", ["native", "onnx", "torch", "mlx"])
@pytest.mark.parametrize("layout", [layouts.own_head, layouts.only_head])
def test_each_engine_uses_the_stored_head(tmp_path, layout, engine):
    folder, prompt = layouts.laid_out(tmp_path, layout), [1, 2, 3, 257]
    with LLM(folder, engine=engine, dtype="float32") as llm:
        (result,) = llm.generate([prompt], SamplingParams(max_tokens=0, prompt_logprobs=0))
    reference.assert_scores_match(result, reference.greedy(folder, [prompt], 1)[0])


@pytest.mark.parametrize("family", ["gpt2", "gemma3", "qwen3_5"])
def test_a_stored_head_is_found_under_each_familys_names(tmp_path, family):
    config = next(case for case in CASES.values() if case["model_type"] == family)
    text = {"text_config": config["text_config"] | {"tie_word_embeddings": False}} if "text_config" in config else {}
    network = save_random(tmp_path, config | text | {"tie_word_embeddings": False})
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert np.array_equal(Checkpoint(str(tmp_path)).weights.read("head").weight, network.lm_head.weight.detach())
