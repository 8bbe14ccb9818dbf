"""The layer kinds beyond a Llama's, at sizes that fill no tile. tests/reference compares them with `transformers`."""

import json
import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from infercore import Batch, EngineError, Row
from infercore.llm import EngineFactory
from infercore.testing.rig import rigged
from infercore_native.engine import NativeEngine
from infercore_native.structures import PAGE
from tests.support.checkpoints import VOCABULARY, write_tokenizer

TEXT = np.array(random.Random(0).choices(range(256), k=600))  # two spans of keys
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 72, "intermediate_size": 88, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 20, "max_position_embeddings": 1024}
GEMMA = {"model_type": "gemma4_text", "sliding_window": 70, "final_logit_softcapping": 3.0, "global_head_dim": 512}
SMALL = {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 40}
SMALL |= {"vocab_size_per_layer_input": VOCABULARY, "num_key_value_heads": 1}
SMALL |= {"layer_types": [f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding", "full")]}
MOE = {"enable_moe_block": True, "num_experts": 9, "top_k_experts": 3, "moe_intermediate_size": 24}
LATENT = {"model_type": "deepseek_v3", "q_lora_rank": 40, "qk_nope_head_dim": 20, "v_head_dim": 36}
LATENT |= {"first_k_dense_replace": 1, "n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
LATENT |= {"n_group": 3, "topk_group": 2}
CONFIGS = {
    "shared KV": GEMMA | SMALL,
    "expert norms": GEMMA | MOE | {"hidden_size_per_layer_input": 0},
    "sinks": {"model_type": "gpt_oss", "num_local_experts": 5, "num_experts_per_tok": 2},
    "latent": LATENT | {"kv_lora_rank": 512, "qk_rope_head_dim": 64},
    "ragged latent": LATENT | {"kv_lora_rank": 43, "qk_rope_head_dim": 6, "q_lora_rank": None},
}


def write_config(folder, kind, **changes):
    (folder / "config.json").write_text(json.dumps(SIZES | CONFIGS[kind] | changes))
    write_tokenizer(folder)
    return folder


def factory_of(folder, kind, **options):
    return EngineFactory(
        write_config(folder, kind), **{"engine": "native", "random_weights": True, "threads": 1} | options
    )


@pytest.mark.parametrize("quantize", ["none", "int4"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_neither_the_batch_the_threads_nor_the_wanted_positions_change_a_bit(tmp_path, kind, quantize, instructions):
    options = {"quantize": quantize, "engine_options": {"instructions": instructions}}
    with rigged(factory := factory_of(tmp_path, kind, **options), factory.whole) as rig:
        whole = rig.infer("a", TEXT)
    assert whole.std(0).min() > 0
    with rigged(factory := factory_of(tmp_path, kind, threads=3, **options), factory.whole, snapshots=True) as rig:
        for start, end in pairwise([0, 1, 3, 10, 19, 140, 141, 500, 520, 521, 600]):
            positions = np.r_[start:end, start:end]
            wanted = np.flatnonzero((positions % 7 > 3) | (positions == start))[: len(positions) * (start != 10)]
            rows = Row("a", start, end - start), Row("b", start, end - start)
            logits = rig.stage.engine.forward(Batch(factory.whole, rows, TEXT[positions]), wanted)
            np.testing.assert_array_equal(logits, whole[positions[wanted]])


@pytest.mark.parametrize(("kind", "numbers"), [("latent", [576] * 2), ("shared KV", [84, 84, 1024, 0, 0])])
def test_the_cache_holds_only_latents_and_nothing_for_shared_layers_as_the_costs_say(tmp_path, kind, numbers):
    with rigged(factory := factory_of(tmp_path, kind), factory.whole) as rig:
        rig.infer("a", TEXT[: 2 * PAGE])
        assert [layer.token_bytes for layer in rig.wait(factory.estimate()).layers] == [2 * n for n in numbers]
        assert rig.stage.engine._decoder.cache.used_bytes == 2 * PAGE * 2 * sum(numbers)


def test_a_stage_reads_its_own_layers_inputs_and_needs_the_layers_whose_caches_it_reads(tmp_path):
    with rigged(factory := factory_of(tmp_path, "shared KV"), factory.whole) as rig:
        whole = rig.infer("a", TEXT[:80])
    hidden = None
    for start, end in ((0, 0), (1, 4)):
        with rigged(factory, shard := replace(factory.whole, start_layer=start, end_layer=end)) as rig:
            hidden = rig.stage.engine.forward(Batch(shard, (Row("a", 0, 80),), TEXT[:80], hidden), np.arange(80))
    np.testing.assert_array_equal(hidden, whole)
    with pytest.raises(EngineError, match="Layer 3 reads the KV cache of layer 1"):
        NativeEngine(factory.config).prepare(replace(factory.whole, start_layer=2))
