"""Unusual folders, against what `transformers` makes of them."""

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from infercore import LLM, SamplingParams
from infercore.models import Checkpoint
from tests.support import layouts, reference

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
