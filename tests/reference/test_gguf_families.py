"""Each family, from the GGUF file that llama.cpp's converter makes of a tiny checkpoint that `transformers` saves."""

import json
from dataclasses import replace
from itertools import pairwise

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from infercore import ModelError
from infercore.contract import Shard
from infercore.llm import EngineFactory
from infercore.plugins import Registry
from infercore.testing.rig import Piece, rigged
from tests.support import llama_cpp
from tests.support.families import CASES, FAMILIES, save_random
from tests.support.gguf_conversion import convert
from tests.support.gguf_edits import edited, read_gguf
from tests.support.groups import group_logits
from tests.support.reference import TOLERANCE

pytestmark = pytest.mark.slow

TEXT = list(range(10, 110))  # past every window and every original context
EXACT = {"dtype": "float32", "device": "cpu", "threads": 1, "max_context": 128, "max_sequences": 2}
EXACT |= {"engine": "native", "quantize": "none", "tokenizer": "bytes"}

_NO_WINDOW = "the converter drops the window"
_GEMMA = "the converter drops the attention's scale and the window's period"
INEXPRESSIBLE = {
    "llama wide heads": "no key has the activation",
    "llama yarn tuned": "the converter drops mscale and mscale_all_dim",
    "mistral window": _NO_WINDOW,
    "qwen2 window": _NO_WINDOW,
    "gemma3_text plain": _GEMMA,
    "gemma3_text scaled": _GEMMA,
    "gemma3 text": _GEMMA,
    "gemma3 untied": _GEMMA,
    "gpt2 unscaled": "no key has the activation or the attention's scale",
    "codegen partial": "llama.cpp has no such architecture",
    "mixtral window": _NO_WINDOW,
    "qwen3_moe plain": "no key says whether to renormalise, and llama.cpp always does",
    "qwen3_moe renormalised": _NO_WINDOW,
    "smollm3 window": _NO_WINDOW,
    "gemma4_unified_text untied": "the converter does not know it without its wrapper",
    "deepseek_v3 whole queries": "no key says that RoPE is not interleaved",
    "glm4_moe_lite plain": "the converter needs first_k_dense_replace, which published configs have",
    "ministral3 window": _NO_WINDOW,
    "mistral3 mistral": _NO_WINDOW,
}


def _without(config, *names):
    return {name: value for name, value in config.items() if name not in names}


_AS_PUBLISHED = {"query_pre_attn_scalar": 32, "sliding_window_pattern": 6, "num_hidden_layers": 7}
_GEMMA_TEXT = {"text_config": CASES["gemma3 text"]["text_config"] | _AS_PUBLISHED}
_TUNED = _without(CASES["llama yarn tuned"]["rope_parameters"], "mscale", "mscale_all_dim")
_NARROW = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
_OLLAMAS_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
CONFIGS = {case: config for case, config in CASES.items() if case not in INEXPRESSIBLE} | {
    "llama wide heads with silu": CASES["llama wide heads"] | {"hidden_act": "silu"},
    "llama yarn with other bounds": CASES["llama yarn tuned"] | {"rope_parameters": _TUNED},
    "gemma3_text as published": CASES["gemma3_text plain"] | _AS_PUBLISHED,
    "gemma3_text scaled as published": CASES["gemma3_text scaled"] | _AS_PUBLISHED,
    "gemma3_text as deep as 27B": CASES["gemma3_text plain"]
    | _AS_PUBLISHED
    | _NARROW
    | {"num_hidden_layers": 62, "query_pre_attn_scalar": 8},
    "gemma3_text as long as 4B": CASES["gemma3_text plain"]
    | _AS_PUBLISHED
    | {"max_position_embeddings": 131_072, "rope_parameters": _OLLAMAS_ROPES},
    "gemma3 as published": CASES["gemma3 text"] | _GEMMA_TEXT,
    "gpt2 plain": CASES["gpt2 plain"] | {"n_ctx": 1024},  # the converter needs this, which published configs have
    "mixtral no window": CASES["mixtral window"] | {"sliding_window": None},
    "qwen3_moe no window": CASES["qwen3_moe renormalised"] | {"use_sliding_window": False},
    "smollm3 other pattern": CASES["smollm3 window"] | {"use_sliding_window": False, "sliding_window": None},
    "deepseek_v3 interleaved": CASES["deepseek_v3 whole queries"] | {"rope_interleave": True},
    "glm4_moe_lite as published": CASES["glm4_moe_lite plain"] | {"first_k_dense_replace": 1},
    "ministral3 no window": CASES["ministral3 window"] | {"sliding_window": None},
    "mistral3 no window": CASES["mistral3 mistral"]
    | {"text_config": CASES["mistral3 mistral"]["text_config"] | {"sliding_window": None}},
}
FUSED = ["llama untied with biases", "qwen2 plain", "qwen3_5_text unshared heads", "qwen3_5_moe fused"]
QUANTISED = "qwen3_5_text plain"


def _add_mtp(folder):
    """Published Qwen3.5 models have a layer for multi-token prediction, which `transformers` does not save."""
    tensors = {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}
    added = {
        f"mtp.layers.0.{name.split('layers.2.')[1]}": each for name, each in tensors.items() if "layers.2." in name
    }
    added["mtp.fc.weight"] = np.ones((64, 128), np.float32)
    save_file(added, folder / "model-mtp.safetensors")
    if (path := folder / "model.safetensors.index.json").exists():
        index = json.loads(path.read_text())
        index["weight_map"] |= dict.fromkeys(added, "model-mtp.safetensors")
        path.write_text(json.dumps(index))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Each case's folder, with its GGUF files, and the logits of `transformers`."""
    root, cases, commands = tmp_path_factory.mktemp("gguf"), {}, []
    for case, config in CONFIGS.items():
        folder = root / case.replace(" ", "-")
        with torch.inference_mode():
            cases[case] = folder, save_random(folder, config)(torch.tensor([TEXT])).logits[0].numpy()
        if case.startswith("qwen3_5"):
            _add_mtp(folder)
        files = {"f32": ["f32"]}
        files |= {"fused": ["f32", "--fuse-qkv", "--fuse-gate-up-exps"]} if case in FUSED else {}
        files |= {"q8_0": ["q8_0"]} if case == QUANTISED else {}
        commands += [[folder, "--outfile", folder / f"{name}.gguf", "--outtype", *rest] for name, rest in files.items()]
    convert(llama_cpp.source(), commands)
    return cases


def logits_of(model, cuts=(), **options):
    """Through stages that begin at `cuts`: two chunks of a prompt, and then position by position."""
    factory = EngineFactory(model, **EXACT | options)
    pieces = [TEXT[start:end] for start, end in pairwise([0, 40, *range(94, 101)])]
    for start, end in pairwise([0, *cuts, factory.whole.n_layers]):
        with rigged(factory, replace(factory.whole, start_layer=start, end_layer=end - 1)) as rig:
            pieces = [rig.infer("a", piece) for piece in pieces]
    return np.concatenate(pieces)


def assert_gives(model, expected, **options):
    """Stages with layer inputs need the tokens, which `infer_tensor` does not carry. Their split has its own test."""
    needs_tokens = "layer_inputs" in Registry.installed().checkpoint(str(model)).spec.features
    for cuts in [()] if needs_tokens else [(), (1, 3)]:
        assert np.abs(logits_of(model, cuts, **options) - expected).max() < TOLERANCE, cuts


def test_every_family_that_the_converter_knows_is_converted():
    assert INEXPRESSIBLE.keys() <= CASES.keys()
    assert FAMILIES.keys() - {config["model_type"] for config in CONFIGS.values()} == {"codegen", "gemma4_unified_text"}


@pytest.mark.parametrize("case", CONFIGS)
def test_the_file_alone_gives_the_logits_of_transformers_whole_and_split(converted, case):
    folder, expected = converted[case]
    assert_gives(folder / "f32.gguf", expected)
    own, usual = (Registry.installed().checkpoint(str(model)).spec for model in (folder / "f32.gguf", folder))
    assert own.features - {"tiled_value_heads"} == usual.features
    assert (own.context_length, own.joined_layers) == (usual.context_length, usual.joined_layers)
    assert own.for_context(2**20).context_length == usual.for_context(2**20).context_length


@pytest.mark.parametrize("case", FUSED)
def test_fused_projections_give_the_same(converted, case):
    folder, expected = converted[case]
    names = read_gguf(folder / "fused.gguf")[1]
    assert "blk.2.attn_qkv.weight" in names
    assert ("blk.2.ffn_gate_up_exps.weight" in names) == ("moe" in case)
    assert_gives(folder / "fused.gguf", expected)


@pytest.mark.parametrize(
    ("engine", "case"),
    [
        ("onnx", "llama llama3"),
        ("onnx", "gpt2 plain"),
        ("onnx", "qwen3_moe no window"),
        ("torch", "gemma3 as published"),
        ("torch", "qwen3_5_moe fused"),
        ("torch", "gemma4 small"),
        ("torch", "deepseek_v3 yarn"),
        ("mlx", "qwen3_5_moe fused"),
        ("mlx", "gpt_oss yarn"),
    ],
)
def test_the_other_engines_give_the_same(converted, engine, case):
    folder, expected = converted[case]
    assert_gives(folder / "f32.gguf", expected, engine=engine)


def test_q8_0_gives_the_logits_of_its_own_weights_in_float32(converted, tmp_path):
    folder, exact = converted[QUANTISED]
    quantised = {name: each for name, each in read_gguf(folder / "q8_0.gguf")[1].items() if each[1].name != "F32"}
    assert quantised["blk.0.attn_qkv_gate.weight"][1].name == "Q8_0"
    floats = {name: gguf.dequantize(*each) for name, each in quantised.items()}
    expected = logits_of(edited(folder / "q8_0.gguf", tmp_path / "floats.gguf", tensors=floats))
    assert_gives(folder / "q8_0.gguf", expected)
    assert 0 < np.median(np.abs(expected - exact).mean(1)) < 0.1 * exact.std()


def test_a_llama_file_that_states_a_window_has_it(converted, tmp_path):
    """The weights are those of the case without one, since both are drawn from the same seed."""
    with torch.inference_mode():
        expected = save_random(tmp_path, CASES["mistral window"])(torch.tensor([TEXT])).logits[0].numpy()
    source = converted["mistral no window"][0] / "f32.gguf"
    assert_gives(edited(source, tmp_path / "window.gguf", {"llama.attention.sliding_window": 24}), expected)


VISION = {"v.blk.0.attn_q.weight": np.ones((8, 8)), "mm.mm_input_projection.weight": np.ones((8, 64))}


def test_ollamas_gemma_with_images_leaves_out_its_constants(converted, tmp_path):
    folder, expected = converted["gemma3_text as long as 4B"]
    keys = dict.fromkeys(key for key in read_gguf(folder / "f32.gguf")[0] if ".rope." in key or "epsilon" in key)
    keys |= {"gemma3.mm.tokens_per_image": 256, "gemma3.vision.block_count": 1}
    assert_gives(edited(folder / "f32.gguf", tmp_path / "sha256-0", keys, VISION), expected)


def test_ollamas_gemma_for_text_has_other_keys_and_a_cap_that_the_model_lacks(converted, tmp_path):
    folder, expected = converted["gemma3_text scaled as published"]
    keys = {"rope.freq_base": None, "rope.freq_base_swa": None, "final_logit_softcapping": 30.0}
    keys |= {"rope.global.freq_base": 5000.0, "rope.local.freq_base": 100.0}
    keys |= {"attention.sliding_window_pattern": [layer != 5 for layer in range(7)]}
    own = {f"gemma3.{key}": value for key, value in keys.items()}
    assert_gives(edited(folder / "f32.gguf", tmp_path / "sha256-0", own), expected)


def test_ollamas_qwen_has_separate_tensors_and_heads_for_each_layer(converted, tmp_path):
    folder, expected = converted["qwen3_5 text"]
    old, changes = read_gguf(folder / "f32.gguf")[1], VISION | {"mtp.fc.weight": np.ones((64, 128))}
    changes |= dict.fromkeys(name for name in old if name.startswith("blk.4."))
    for block in ("blk.0.", "blk.1.", "blk.3."):
        gone = [block + name for name in ("attn_qkv_gate.weight", "ssm_beta_alpha.weight", "ssm_dt.bias")]
        wide, rates, bias = (old[name][0] for name in gone)
        parts = {"attn_qkv": wide[:-96], "attn_gate": wide[-96:], "ssm_beta": rates[:4], "ssm_alpha": rates[4:]}
        changes |= dict.fromkeys(gone) | {f"{block}{name}.weight": part for name, part in parts.items()}
        changes[f"{block}ssm_dt"] = bias
    keys = dict.fromkeys(("nextn_predict_layers", "attention.recurrent_layers", "full_attention_interval"))
    keys |= {"block_count": 4, "attention.head_count_kv": [0, 0, 2, 0], "ssm.v_head_reordered": True}
    keys |= {"rope.dimension_sections": [2, 1, 1], "mrope_sections": [2, 1, 1], "rope.mrope_section": [2, 1, 1]}
    keys |= {"rope.mrope_interleaved": True, "vision.block_count": 1, "image_token_id": 5, "vision_end_token_id": 6}
    own = {f"qwen35.{key}": value for key, value in keys.items()}
    assert_gives(edited(folder / "f32.gguf", tmp_path / "sha256-0", own, changes), expected)


def _renamed(tensors, endings):
    """The changes that give each tensor with one of these endings the other one."""
    changes = {}
    for old, new in endings.items():
        for name in [name for name in tensors if name.endswith(old)]:
            changes |= {name: None, name.removesuffix(old) + new: tensors[name]}
    return changes


def _under(architecture, keys, *dropped):
    """The changes that move the keys under another architecture's name, but for those `dropped`."""
    prefix = keys["general.architecture"] + "."
    own = {key.removeprefix(prefix): value for key, value in keys.items() if key.startswith(prefix)}
    moved = {f"{architecture}.{key}": value for key, value in _without(own, *dropped).items()}
    return dict.fromkeys(prefix + key for key in own) | moved | {"general.architecture": architecture}


def test_ollamas_gemma_4_has_separate_gates_and_parts_for_images_and_sound(converted, tmp_path):
    folder, expected = converted["gemma4 moe"]
    old = read_gguf(folder / "f32.gguf")[1]
    changes = _renamed(old, {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}) | VISION
    changes |= dict.fromkeys(("a.blk.0.ln1.weight", "model.vision_tower.std_bias"), np.ones(8))
    for layer in range(4):
        gate, up = np.split(old[fused := f"blk.{layer}.ffn_gate_up_exps.weight"][0], 2, axis=1)
        changes |= {fused: None, fused.replace("_up", ""): gate, fused.replace("_gate", ""): up}
    keys = {"gemma4.audio.block_count": 1, "gemma4.vision.block_count": 1}
    assert_gives(edited(folder / "f32.gguf", tmp_path / "sha256-0", keys, changes), expected)


def test_a_stage_of_a_small_gemma_4_reads_its_layers_and_the_tables_but_no_spare_keys(converted, tmp_path):
    folder, expected = converted["gemma4 small"]
    old = read_gguf(folder / "f32.gguf")[1]
    spare = {f"blk.4.{name}.weight": old[f"blk.2.{name}.weight"] for name in ("attn_k", "attn_v", "attn_k_norm")}
    assert not spare.keys() & old.keys()
    assert_gives(path := edited(folder / "f32.gguf", tmp_path / "published.gguf", tensors=spare), expected)
    spec = Registry.installed().checkpoint(str(path)).spec
    for first, last in ((1, 1), (2, 5)):
        own = (*(f"blk.{layer}." for layer in range(first, last + 1)), *["output_norm"] * (last == 5))
        wanted = {name for name in old if name.startswith((*own, "token_embd", "per_layer_"))}
        assert {*spec.tensors(Shard("m", first, last, 6), old | spare)} == wanted
    factory, hidden = EngineFactory(path, **EXACT), None
    for first, last in ((0, 0), (1, 1)):
        with rigged(factory, replace(factory.whole, start_layer=first, end_layer=last)) as rig:
            hidden = np.array(rig.step(Piece("a", TEXT, settings=None), hidden=hidden).hidden)
    with rigged(factory, replace(factory.whole, start_layer=2)) as rig:
        (answer,) = rig.answers(Piece("a", TEXT, settings=None, scores=True), hidden=hidden)
    scores = torch.tensor(expected).log_softmax(-1)[range(len(TEXT) - 1), TEXT[1:]]
    assert answer.logprobs == pytest.approx(scores.tolist(), abs=TOLERANCE)


def test_ollamas_gpt_oss_has_other_names_and_leaves_out_its_constants(converted, tmp_path):
    folder, expected = converted["gpt_oss yarn"]
    old_keys, old = read_gguf(folder / "f32.gguf")
    keys = _under("gptoss", old_keys, "rope.scaling.type", "rope.scaling.yarn_truncate", "expert_feed_forward_length")
    endings = {"attn_output.weight": "attn_out.weight", "attn_output.bias": "attn_out.bias"}
    changes = _renamed(old, endings | {"sinks.weight": "sinks", "post_attention_norm.weight": "ffn_norm.weight"})
    assert_gives(edited(folder / "f32.gguf", tmp_path / "sha256-0", keys, changes), expected)
    first = edited(tmp_path / "sha256-0", tmp_path / "sha256-1", {}, {"blk.0.ffn_gate_up_exps.weight": np.ones(8)})
    with pytest.raises(ModelError, match="Pull it again"):
        Registry.installed().checkpoint(str(first))


def test_ollamas_glm_and_ministral_are_the_same_models_under_other_keys(converted, tmp_path):
    glm, ministral = (converted[case][0] / "f32.gguf" for case in ("glm4_moe_lite as published", "mistral3 ministral"))
    keys = dict.fromkeys(("attention.temperature_scale", "rope.scaling.yarn_log_multiplier"))
    keys |= {"rope.scaling_beta": 0.2, "rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 1.0}
    keys |= {"rope.scaling.beta_fast": 32.0, "image_token_index": 10, "spatial_merge_size": 2}
    for source, changes in (
        (glm, _under("glm4moelite", read_gguf(glm)[0])),
        (ministral, {f"mistral3.{key}": value for key, value in keys.items()}),
    ):
        own = edited(source, tmp_path / f"sha256-{len(changes)}", changes, VISION)
        assert Registry.installed().checkpoint(str(own)).spec == Registry.installed().checkpoint(str(source)).spec


def test_an_older_deepseek_file_has_one_matrix_for_its_keys_and_values(converted, tmp_path):
    folder, expected = converted["deepseek_v3 yarn"]
    old, changes = read_gguf(folder / "f32.gguf")[1], {}
    for block in (f"blk.{layer}.attn" for layer in range(4)):
        keys, values = (old[f"{block}_{part}_b.weight"][0] for part in "kv")
        changes |= dict.fromkeys(f"{block}_{part}_b.weight" for part in "kv")
        changes[f"{block}_kv_b.weight"] = np.concatenate([keys.swapaxes(1, 2), values], axis=1).reshape(-1, 64)
    sizes = {"key_length_mla": None, "value_length_mla": None, "key_length": 48, "value_length": 24, "head_count_kv": 4}
    own = {f"deepseek2.attention.{key}": value for key, value in sizes.items()}
    assert_gives(edited(folder / "f32.gguf", tmp_path / "older.gguf", own, changes), expected)


@pytest.mark.parametrize("case", ["qwen3_5_text plain", "qwen3_5_moe fused", "deepseek_v3 yarn", "gpt_oss yarn"])
def test_a_group_follows_the_files_own_order_of_heads(converted, case):
    folder, expected = converted[case]
    factory = EngineFactory(folder / "f32.gguf", **EXACT)
    for shares in ((1, 1), (1, 2, 4)):
        assert np.abs(group_logits(factory, shares, [TEXT[:98], TEXT[98:]]) - expected).max() < TOLERANCE
