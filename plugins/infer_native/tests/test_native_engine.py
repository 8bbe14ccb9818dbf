import random
from zipfile import ZipFile

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from infercore import LLM, EngineError, Fork, SamplingParams
from infercore.llm import EngineFactory
from infercore.testing.checkpoint import write_hybrid
from infercore.testing.reference import reference_logits
from infercore.testing.rig import Piece, rigged
from tests.compat.releases import RELEASED
from tests.support.checkpoints import write_checkpoint
from tests.support.damage import damage

TEXT = random.Random(0).choices(range(256), k=1100)  # three spans of keys


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    """No size is a multiple of a tile or a group, and five heads share each key head."""
    sizes = {"hidden_size": 120, "intermediate_size": 200, "num_attention_heads": 10, "num_hidden_layers": 2}
    return write_checkpoint(tmp_path_factory.mktemp("ragged"), **sizes, attention_bias=True)


@pytest.fixture
def options(instructions):
    return {"engine": "native", "engine_options": {"instructions": instructions}}


def logits_of(folder, cuts, **options):
    factory = EngineFactory(folder, **{"threads": 1} | options)
    with rigged(factory, factory.whole) as rig:
        return np.concatenate([rig.infer("a", piece) for piece in np.split(np.array(TEXT), cuts)])


@pytest.mark.slow
def test_each_precision_errs_about_as_much_as_plainly_rounded_weights_do(ragged, options, tmp_path):
    """Rounding the inputs too doubles the variance at 8 bits, and is lost in that of 4 bits."""
    exact = reference_logits(ragged, TEXT)
    assert np.abs(logits_of(ragged, [], **options, quantize="none") - exact).max() < 1e-3
    (tmp_path / "config.json").write_text((ragged / "config.json").read_text())
    for bits, bound in ((8, 2), (4, 1)):
        tensors = load_file(ragged / "model.safetensors")
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            blocks = np.array_split(tensors[name], range(64, tensors[name].shape[1], 64), axis=1)
            steps = [np.abs(block).max(1, keepdims=True) / (2 ** (bits - 1) - 1) for block in blocks]
            tensors[name] = np.hstack([np.rint(block / step) * step for block, step in zip(blocks, steps, strict=True)])
        save_file(tensors, tmp_path / "model.safetensors")
        plain = np.abs(reference_logits(tmp_path, TEXT) - exact).mean()
        assert np.abs(logits_of(ragged, [], **options, quantize=f"int{bits}") - exact).mean() < bound * plain


@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
def test_neither_the_batch_nor_the_threads_change_a_bit(ragged, options, quantize):
    whole = logits_of(ragged, [], **options, quantize=quantize)
    cuts = [*np.cumsum(range(1, 12)), 500, 515, 1020, *range(1021, 1030), 1090, 1091]
    np.testing.assert_array_equal(logits_of(ragged, cuts, **options, quantize=quantize, threads=3), whole)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
def test_every_released_family_decodes_to_the_bit_what_it_prefills(quantize, tmp_path):
    """It takes the sanitizers through MoE, layer norms and each activation, with no need of transformers."""
    with ZipFile(RELEASED / "0.1.0/files.zip") as file:
        file.extractall(tmp_path, [name for name in file.namelist() if name.startswith("configs/")])
    for config in sorted(tmp_path.rglob("config.json")):
        factory = EngineFactory(config.parent, engine="native", threads=2, quantize=quantize, random_weights=True)
        with rigged(factory, factory.whole) as rig:
            cut = [rig.infer("a", piece) for piece in np.split(np.array(TEXT[:70]), [1, 2, 5, 14, 65])]
            np.testing.assert_array_equal(np.concatenate(cut), rig.infer("b", np.array(TEXT[:70])), config.parent.name)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_hybrid(tmp_path_factory.mktemp("hybrid"))


@pytest.mark.parametrize("quantize", ["none", "int4"])
def test_gated_delta_net_decodes_to_the_bit_what_it_prefills_on_any_threads(hybrid, options, quantize):
    whole = logits_of(hybrid, [], **options, quantize=quantize)
    cuts = [1, 2, *np.cumsum(range(3, 12)), 500, *range(1021, 1030)]  # some are shorter than the convolution
    np.testing.assert_array_equal(logits_of(hybrid, cuts, **options, quantize=quantize, threads=3), whole)


def test_gated_delta_net_gives_a_row_the_same_bits_alone_and_in_a_batch(hybrid):
    factory, texts = EngineFactory(hybrid, engine="native", threads=2), {"a": TEXT[:41], "b": TEXT[50:53], "c": [9, 8]}
    with rigged(factory, factory.whole) as rig:
        rig.step(Piece("a", TEXT[:40]))
        answers = rig.answers(*(Piece(name, text, 40 * (name == "a")) for name, text in texts.items()))
        assert answers == [rig.cold(text) for text in texts.values()]


def test_quantised_answers_are_the_same_alone_and_batched_split_and_drafted(ragged):
    prompts = [TEXT[:length] for length in (1, 70, 130, 600)]
    params = SamplingParams(max_tokens=30, temperature=0.3, seed=1, logprobs=0, ignore_eos=True)
    with LLM(ragged, engine="native", threads=1, max_sequences=1, speculate=False) as llm:
        expected = [result.logprobs for result in llm.generate(prompts, params)]
    with LLM(ragged, engine="native", threads=2, split=[1, 1]) as llm:
        assert [result.logprobs for result in llm.generate(prompts, params)] == expected


def test_a_fork_of_a_fork_survives_its_sources(ragged):
    factory = EngineFactory(ragged, engine="native", threads=1)
    with rigged(factory, factory.whole) as rig:
        rig.prefill(Piece("a", TEXT[:200]))
        rig.step(Piece("c", TEXT[:129], 128), forks=[Fork("a", "b", 190), Fork("b", "c", 128)], releases=["b"])
        rig.step(Piece("a", TEXT[::-1][:100], 5))
        assert rig.answers(Piece("c", TEXT[:130], 129), releases=["a"]) == [rig.cold(TEXT[:130])]


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_damaged_weight_is_an_error_and_not_a_wrong_answer(tmp_path, quantize):
    tensors = load_file(path := write_checkpoint(tmp_path) / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = np.nan
    save_file(tensors, path)
    with LLM(tmp_path, engine="native", quantize=quantize) as llm, pytest.raises(EngineError, match="damaged"):
        llm.generate("a", SamplingParams(max_tokens=1))


def test_closing_ends_its_threads(ragged):
    factory = EngineFactory(ragged, engine="native", threads=40)
    before = psutil.Process().num_threads()
    with rigged(factory, factory.whole):
        assert psutil.Process().num_threads() > before + 30
    assert psutil.Process().num_threads() < before + 10


@pytest.mark.slow
def test_files_that_were_cut_short_or_damaged_are_made_again(ragged, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("INFERCORE_CACHE_DIR", str(tmp_path))
    expected = logits_of(ragged, [], engine="native")
    files = list(tmp_path.glob("native/v1/*/*.bin"))
    assert {path.name for path in files} == {"embedding.float32.bin", "head.8.bin", "layer0.8.bin", "layer1.8.bin"}
    for path in files:
        path.write_bytes(path.read_bytes()[:-1])
    np.testing.assert_array_equal(logits_of(ragged, [], engine="native"), expected)
    caplog.clear()
    for path in files:
        damage(path)
    np.testing.assert_array_equal(logits_of(ragged, [], engine="native"), expected)
    assert [caplog.text.count(f"{path} is damaged") for path in files] == [1] * 4


def test_int4_does_not_depend_on_what_other_precisions_have_stored(tmp_path, monkeypatch):
    model = write_checkpoint(tmp_path, num_hidden_layers=1)
    monkeypatch.setenv("INFERCORE_CACHE_DIR", str(tmp_path / "alone"))
    expected = logits_of(model, [], engine="native", quantize="int4")
    monkeypatch.setenv("INFERCORE_CACHE_DIR", str(tmp_path / "both"))
    logits_of(model, [], engine="native", quantize="int8")
    np.testing.assert_array_equal(logits_of(model, [], engine="native", quantize="int4"), expected)
    stored = {path.name for path in tmp_path.glob("alone/native/v1/*/*.bin")}
    assert stored == {"embedding.float32.bin", "head.6.bin", "layer0.4.v2.bin"}
