import os
import random

import gguf
import numpy as np
import pytest

from infercore import LLM, ConfigError, EngineError, SamplingParams
from infercore.engine import cache_dir
from infercore.llm import EngineFactory
from infercore.testing.rig import rigged
from infercore_gguf.blocks import QUANTISED
from infercore_native.compiler import BLOCK_FORMATS
from plugins.infer_native.tests.calls import block_products
from tests.support.gguf_files import COMMON, MIXED, Q4_K_M, random_blocks, write_gguf

TEXT = np.array(random.Random(0).choices(range(256), k=230))
FORMATS = {each.name: each for each in QUANTISED}


def logits_of(path, cuts=(), **options):
    factory = EngineFactory(path, **{"engine": "native", "threads": 1} | options)
    with rigged(factory, factory.whole) as rig:
        return np.concatenate([rig.infer("a", piece) for piece in np.split(TEXT, cuts)])


def test_the_kernels_have_every_common_format():
    assert set(COMMON) <= set(BLOCK_FORMATS)


@pytest.mark.parametrize("kind", BLOCK_FORMATS)
def test_inputs_that_need_no_rounding_give_the_exact_products_even_where_the_sums_are_largest(instructions, kind):
    chance, own = np.random.default_rng(0), FORMATS[kind]
    data = random_blocks(kind, (64, columns := 512 if own.size == 256 else 352), chance)
    codes = {"Q6_K": slice(0, 192), "IQ4_XS": slice(8, None), "MXFP4": slice(1, None)}.get(kind)
    codes = codes or slice(16 if own.size == 256 else 4 if kind == "Q4_1" else 2, None)
    for row, byte in enumerate((0x00, 0xFF, 0x77, 0x7F, 0x80)):
        data[row].reshape(-1, own.block_bytes)[:, codes] = byte
    weights = gguf.dequantize(data, gguf.GGMLQuantizationType[kind]).astype(np.float64)
    x = np.vstack([np.full(columns, 127), np.full(columns, -127), chance.integers(-127, 128, (9, columns))])
    x[2:, ::32] = 127
    x = np.vstack([x, 127 * np.eye(columns)])
    bound = 1e-6 * np.abs(x).sum(1, keepdims=True) * np.abs(weights).max()  # a few roundings of float32
    together = block_products(instructions, kind, data, x)
    assert (np.abs(together - x @ weights.T) <= bound).all()
    for row in range(3):
        np.testing.assert_array_equal(block_products(instructions, kind, data, x[[row]])[0], together[row])


@pytest.mark.parametrize(
    ("types", "sizes"),
    [
        (Q4_K_M, {}),
        (MIXED, {"experts": 4}),
        ({"": "Q5_0", "attn_k": "Q4_1", "ffn_up": "F16", "ffn_down": "Q8_0"}, {"hidden": 96, "inner": 160}),
    ],
    ids=["Q4_K_M", "every format, with experts", "rare formats, with rows that fill no tile"],
)
def test_it_is_near_the_unpacked_file_and_neither_the_batch_nor_the_threads_change_a_bit(
    tmp_path, instructions, types, sizes
):
    path, options = write_gguf(tmp_path / "a.gguf", types, **sizes), {"engine_options": {"instructions": instructions}}
    whole, exact = logits_of(path, **options), logits_of(path, quantize="none", **options)
    assert np.median(np.abs(whole - exact)) < 0.03 * exact.std()  # a router's near tie may go the other way
    np.testing.assert_array_equal(logits_of(path, np.cumsum(range(1, 12)), threads=3, **options), whole)


@pytest.mark.parametrize("quantize", [None, "none", "int4"])
def test_nothing_is_kept_on_disk(tmp_path, quantize):
    before = set(cache_dir().glob("native/v*/*/*"))
    logits_of(write_gguf(tmp_path / "a.gguf", Q4_K_M | {"attn_k": "Q3_K"}, layers=1), quantize=quantize)
    assert set(cache_dir().glob("native/v*/*/*")) == before


async def test_common_formats_are_held_at_the_size_of_the_file_whatever_quantize_says(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", Q4_K_M)
    costs = await EngineFactory(path, engine="native", quantize="int4").estimate()
    assert costs.head_bytes + sum(layer.weight_bytes for layer in costs.layers) < 1.02 * path.stat().st_size


def test_only_a_rare_format_is_quantised_again_with_a_line_that_says_what_that_costs(tmp_path, caplog):
    common = write_gguf(tmp_path / "a.gguf", Q4_K_M)
    np.testing.assert_array_equal(logits_of(common, quantize="int4"), logits_of(common, dtype="float32"))
    assert caplog.messages == ["--quantize int4 changes nothing, since the file's own weights are kept as they are."]
    caplog.set_level("INFO")
    LLM(write_gguf(tmp_path / "b.gguf", Q4_K_M | {"ffn_up": "Q3_K"}), engine="native").close()
    assert ", Q4_K and int8, " in caplog.text
    assert (
        "The weights in Q3_K are quantised again, to int8. They take 512.0 KiB, where the file has 220.0 KiB"
        in caplog.text
    )


def test_a_file_that_does_not_fit_once_it_is_unpacked_says_why(tmp_path, caplog):
    with pytest.raises(ConfigError, match="a file of a smaller type"):
        LLM(write_gguf(tmp_path / "a.gguf", "Q2_K"), engine="native", memory=2**20)
    assert "The weights in Q2_K are quantised again" in caplog.text


def test_a_damaged_scale_is_an_error_and_not_a_wrong_answer(tmp_path):
    reader = gguf.GGUFReader(path := write_gguf(tmp_path / "a.gguf", Q4_K_M), "r+")
    next(each for each in reader.tensors if each.name == "blk.1.ffn_up.weight").data[3, :2] = 255
    reader.data.flush()
    with LLM(path, engine="native") as llm, pytest.raises(EngineError, match="damaged"):
        llm.generate("a", SamplingParams(max_tokens=1))


def test_the_file_may_be_moved_or_touched_while_it_runs_but_not_overwritten(tmp_path):
    params = SamplingParams(max_tokens=4, temperature=0)
    with LLM(path := write_gguf(tmp_path / "a.gguf", Q4_K_M), engine="native") as llm:
        expected, moved = llm.generate("a", params)[0].text, path.rename(tmp_path / "b.gguf")
        os.utime(moved)
        assert llm.generate("a", params)[0].text == expected
        write_gguf(moved, Q4_K_M, seed=1)
        with pytest.raises(EngineError, match="has changed since the model was loaded"):
            llm.generate("b", params)
