"""Each kind of layer and of file, shared by a group, against one engine that has it whole."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from infercore import LLM, ConfigError, SamplingParams
from infercore.cluster.head.launching import Launched
from infercore.contract import Group
from infercore.llm import EngineFactory
from infercore.llm.device_nodes import launcher_of
from infercore.models import BlockMatrix
from infercore.testing.rig import rigged
from tests.reference.test_families import EXACT, TEXT
from tests.support.checkpoints import write_checkpoint
from tests.support.families import CASES, save_random
from tests.support.gguf_files import MIXED, Q4_K_M, write_gguf
from tests.support.groups import group_logits
from tests.support.paged import paged_registry
from tests.support.quantized import quantize
from tests.support.reference import TOLERANCE

pytestmark = pytest.mark.slow

PIECES = [TEXT[start:end] for start, end in pairwise([0, 40, *range(96, 101)])]
SHARES = (1, 1), (3, 1), (1, 1, 1), (1, 2, 4)
KINDS = [
    *("llama tied", "llama untied with biases", "llama wide heads", "qwen3 plain", "phi3 window", "gemma3_text plain"),
    *("gpt2 plain", "codegen partial", "qwen3_moe renormalised", "qwen3_5_text plain", "qwen3_5_text unshared heads"),
    *("qwen3_5_moe fused", "gemma4 small", "gemma4 moe", "gpt_oss yarn", "deepseek_v3 yarn"),
    "deepseek_v3 whole queries",
]


def alone(factory):
    with rigged(factory, factory.whole) as rig:
        return np.concatenate([rig.infer("a", piece) for piece in PIECES])


def error_of(factory, shares, expected):
    return np.abs(group_logits(factory, shares, PIECES) - expected).max()


@pytest.mark.parametrize("case", KINDS)
def test_in_float32_a_group_gives_the_logits_of_one_engine(tmp_path, case):
    save_random(tmp_path, CASES[case])
    native, torch = (EngineFactory(tmp_path, engine=engine, **EXACT) for engine in ("native", "torch"))
    expected = alone(native)
    for factory, shares in [*((native, each) for each in SHARES), (torch, SHARES[0]), (torch, SHARES[-1])]:
        assert error_of(factory, shares, expected) < TOLERANCE, (factory.spec.name, shares)


@pytest.mark.parametrize("case", ["llama tied", "qwen3_5_moe fused", "gemma4 moe"])
def test_so_does_the_path_that_torch_takes_on_a_gpu(tmp_path, case):
    save_random(tmp_path, CASES[case])
    factory = EngineFactory(tmp_path, engine="torch", registry=paged_registry(), **EXACT)
    assert error_of(factory, (1, 2), alone(factory)) < TOLERANCE


@pytest.mark.parametrize("name", ["awq", "gptq reordered", "fp8 blocks"])
def test_quantised_safetensors_are_cut_as_their_floats_are(tmp_path, name):
    quantize(folder := write_checkpoint(tmp_path / "model", intermediate_size=96), name)
    factory = EngineFactory(folder, engine="native", **EXACT | {"quantize": "none"})
    assert error_of(factory, (1, 2, 4), alone(factory)) < TOLERANCE


@pytest.mark.parametrize(("types", "experts"), [(Q4_K_M, 0), (MIXED, 0), (MIXED, 4)])
@pytest.mark.parametrize("hidden", [256, 1024])
def test_a_gguf_file_is_cut_too_and_a_group_rounds_little_more_than_one_engine(tmp_path, types, experts, hidden):
    path = write_gguf(tmp_path / "model.gguf", types, hidden=hidden, inner=1024, experts=experts, layers=1)
    exact = alone(floats := EngineFactory(path, engine="native", **EXACT | {"quantize": "none"}))
    packed = EngineFactory(path, engine="native", **EXACT | {"dtype": None})
    usual = np.median(np.abs(alone(packed) - exact))
    for shares in ((1, 1), (1, 2, 4)):
        assert error_of(floats, shares, exact) < TOLERANCE * np.abs(exact).max()
        assert np.median(np.abs(group_logits(packed, shares, PIECES) - exact)) < 1.5 * usual


def sliced(factory, rank, shares):
    return replace(factory.config, group=Group(rank, shares, None)).sliced().checkpoint


def test_a_cut_keeps_a_files_blocks_where_it_can_fall_between_them(tmp_path):
    def formats(hidden):
        path = write_gguf(tmp_path / f"{hidden}.gguf", Q4_K_M, hidden=hidden, inner=768, layers=1)
        weights = sliced(EngineFactory(path, engine="native"), 1, (1, 1)).weights
        return [
            (part.format.name, part.columns)
            for name in ("attention_out", "mlp_out")
            for part in weights.blocks(name, 0)
        ]

    assert formats(512) == [("Q4_K", 256), ("Q6_K", 256)]
    assert formats(256) == [("F32", 128), ("Q6_K", 256)]


def test_a_member_reads_only_its_own_rows_and_experts(tmp_path, monkeypatch):
    def bytes_read(weights, names, experts):
        sizes.clear()
        for name in names:
            for expert in experts:
                weights.read(name, None if name == "head" else 0, expert)
        return sum(sizes)

    sizes, read = [], BlockMatrix.read
    monkeypatch.setattr(BlockMatrix, "read", lambda own, *rest: (sizes.append(own.nbytes), read(own, *rest))[1])
    save_random(tmp_path, CASES["mixtral window"] | {"vocab_size": 512})
    own = sliced(factory := EngineFactory(tmp_path, engine="native"), 1, (1, 1))
    for names in (["qkv"], ["head"]):
        assert 2 * bytes_read(own.weights, names, [None]) == bytes_read(factory.model.weights, names, [None]) > 0
    assert own.spec.layers[0].ffn.experts.held == range(2, 4)


@pytest.mark.parametrize(
    ("case", "refusal"),
    [
        ("llama tied", "The attention of layer 0 has 4 heads, too few for 5 members"),
        ("qwen3_5_text plain", "The Gated DeltaNet of layer 0 has 4 heads"),
        ("deepseek_v3 yarn", "The latent attention of layer 0 has 4 heads"),
    ],
)
def test_a_layer_with_too_few_heads_is_refused_by_name(tmp_path, case, refusal):
    save_random(tmp_path, CASES[case])
    with pytest.raises(ConfigError, match=refusal):
        LLM(tmp_path, engine="torch", tensor_parallel=5)


def test_torch_starts_a_member_for_each_further_device(tmp_path):
    save_random(tmp_path, CASES["qwen3_5_moe fused"])
    prompts, params = [TEXT, TEXT[:9]], SamplingParams(max_tokens=12, temperature=1, seed=1, repetition_penalty=1.1)
    answers = []
    for size in (None, 2):
        with LLM(tmp_path, engine="torch", tensor_parallel=size, **EXACT) as llm:
            answers.append([each.choices[0].tokens for each in llm.generate(prompts, params)])
    assert answers[0] == answers[1]


async def test_a_device_that_is_not_there_stops_the_start(tiny_llama):
    launched = Launched(launcher_of(["cuda:99"], {"model": str(tiny_llama)}), 1, 1)
    with pytest.raises(ConfigError, match=r"cuda:99 cannot be a member of the group\. .*no device 'cuda:99'"):
        await launched.start({}, {"engine": "torch"})
    await launched.close()


@pytest.mark.parametrize("engine", ["native", "onnx"])
async def test_an_engine_times_its_own_kernels_with_no_weights_at_hand(request, engine):
    shape = request.config.rootpath / "benchmarks" / "shapes" / "llama-3.2-1b"
    unloaded = EngineFactory(shape, engine=engine, quantize="int4", random_weights=True, max_context=64).create()
    assert await unloaded.measure_speed() > 0
    await unloaded.close()
