"""What the families' logits do not show: the memory that their caches take, and long heads."""

import numpy as np
import pytest
import torch

from infercore import LLM, ModelError
from infercore.llm import EngineFactory
from infercore.testing.rig import rigged
from tests.support.families import CASES, save_random
from tests.support.reference import TOLERANCE

pytestmark = pytest.mark.slow

TEXT = list(range(10, 50))


@pytest.mark.parametrize(
    ("case", "changes", "numbers"),
    [
        ("gemma4_text dense", {"global_head_dim": 512}, 2 * 2 * (2 * 16 + 512)),
        ("glm4_moe_lite plain", {"kv_lora_rank": 512, "qk_rope_head_dim": 64}, 4 * (64 + 512)),
        ("gemma4 small", {}, 2 * 2 * 2 * (16 + 32)),
    ],
)
def test_long_heads_latents_and_shared_caches_take_what_was_estimated(tmp_path, case, changes, numbers):
    with torch.inference_mode():
        expected = save_random(tmp_path, CASES[case] | changes)(torch.tensor([TEXT])).logits[0].numpy()
    factory = EngineFactory(tmp_path, engine="onnx", quantize="none", threads=1, max_context=64)
    with rigged(factory, factory.whole) as rig:
        logits = np.concatenate([rig.infer("a", piece) for piece in (TEXT[:30], TEXT[30:39], TEXT[39:])])
        held = sum(buffer.array.nbytes for buffer in rig.stage.engine._cache._buffers)
        assert held / 64 == sum(each.token_bytes for each in rig.stage.engine.costs().layers) == 4 * numbers
    assert np.abs(logits - expected).max() < TOLERANCE


def test_a_latent_size_that_the_kernel_lacks_is_refused(tmp_path):
    save_random(tmp_path, CASES["glm4_moe_lite plain"] | {"kv_lora_rank": 20})
    with pytest.raises(ModelError, match="latent key whose size 8 divides, not 36"):
        LLM(tmp_path, engine="onnx")
