"""Arbitrary words, unpacked as AutoAWQ and GPTQModel unpack them.

Neither installs beside the other tests' libraries. So each figure is the CRC-32 of the float16 `[out, in]` that
AutoAWQ's `dequantize_gemm` or GPTQModel 7.7's `dequantize_weight` gave for `words`.
"""

import hashlib
import zlib

import numpy as np
import pytest

from infercore.models import Checkpoint
from tests.support.checkpoints import write_checkpoint
from tests.support.quantized import quantize, save

DOWN = "model.layers.0.mlp.down_proj."
RECORDED = {
    "awq": 0x73F6F585,
    "gptq": 0x840AA077,
    "gptq asymmetric": 0x16BF0733,
    "gptq v2 rows": 0x539AB3C0,
    "gptq int8": 0x6C550BCF,
    "gptq int8 asymmetric": 0x6C550BCF,
    "gptq reordered": 0x362FBFCA,
}


def words(role, like):
    if role == "g_idx":
        return np.arange(len(like), dtype=np.int32) * 5 % 4 if (np.diff(like) < 0).any() else like
    data = np.frombuffer(hashlib.shake_128(role.encode()).digest(4 * like.size), "<i4").reshape(like.shape)
    return ((data % 255 + 1) / 1024).astype(np.float16) if role == "scales" else data


def checkpoint_of(folder, name):
    _, stored = quantize(folder := write_checkpoint(folder / "model", intermediate_size=128), name)
    own = {key: words(key.removeprefix(DOWN), tensor) for key, tensor in stored.items() if key.startswith(DOWN)}
    save(stored | own, folder / "model.safetensors")
    return Checkpoint(str(folder)), own


@pytest.mark.parametrize("name", RECORDED)
def test_the_weights_are_those_of_the_formats_own_library(tmp_path, name):
    weights = checkpoint_of(tmp_path, name)[0].weights.read("mlp_out", 0).weight
    assert zlib.crc32((weights + 0.0).astype("<f2").tobytes()) == RECORDED[name]  # the sum turns -0 into 0
