"""Rewrites a checkpoint in each quantised format, with random codes, beside its twin in floats."""

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

from infercore.models.headers import Entry, header_of
from tests.support.checkpoints import edit_json

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3"}
_TYPES |= {"uint8": "U8", "uint32": "U32", "int32": "I32", "int64": "I64"}


@dataclass(frozen=True)
class Format:
    """`pack` takes a generator and a shape `[out, in]`, and returns tensors by their ending, and the floats."""

    section: dict
    pack: Callable
    kept_as: str | None = None
    modules: str = r"layers.*(_proj|_mqa|w\d)(\.weight)?$"


def _words(numbers, bits):
    """Along each row, from the lowest bits up."""
    grouped = numbers.astype(np.uint32).reshape(len(numbers), -1, 32 // bits)
    return (grouped << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, np.uint32).view(np.int32)


def _integers(random, shape, bits, group, is_symmetric, is_reordered, dtype):
    (rows, columns), top = shape, 2**bits
    groups = np.arange(columns, dtype=np.int32) // (group if group > 0 else columns)
    grid, groups = (rows, groups[-1] + 1), random.permutation(groups) if is_reordered else groups
    codes, scales = random.integers(0, top, shape), (random.uniform(0.2, 0.5, grid) / top).astype(dtype)
    zeros = np.full(grid, top // 2) if is_symmetric else random.integers(0, top, grid)
    floats = (codes - zeros[:, groups]).astype(np.float32) * scales[:, groups].astype(np.float32)
    return codes, zeros, scales, groups, floats


def _awq(random, shape):
    codes, zeros, scales, _, floats = _integers(random, shape, 4, 32, False, False, np.float16)
    order = np.arange(shape[0]).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    return {".qweight": _words(codes[order].T, 4), ".qzeros": _words(zeros[order].T, 4), ".scales": scales.T}, floats


def _gptq(kept_as, bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq"):
    def pack(random, shape):
        codes, zeros, scales, groups, floats = _integers(random, shape, bits, group_size, sym, desc_act, np.float16)
        lowering = _words(np.ones_like(zeros.T), bits) * (checkpoint_format == "gptq")
        tensors = {".qweight": _words(codes, bits).T, ".qzeros": _words(zeros.T, bits) - lowering}
        return tensors | {".scales": scales.T, ".g_idx": groups}, floats

    section = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return Format(section | {"quant_method": "gptq", "checkpoint_format": checkpoint_format}, pack, kept_as)


def _compressed(stored_as, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": stored_as, "config_groups": groups, "ignore": ["lm_head"]}


def _packed(kept_as, bits=4, group=32, symmetric=True, actorder=None):
    def pack(random, shape):
        codes, zeros, scales, groups, floats = _integers(random, shape, bits, group, symmetric, actorder, BF16)
        tensors = {"_packed": _words(codes, bits), "_scale": scales, "_shape": np.array(shape)}
        tensors |= {} if symmetric else {"_zero_point": _words(zeros.T, bits).T}
        return tensors | ({"_g_idx": groups} if actorder else {}), floats

    weights = {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
    weights |= {"type": "int", "num_bits": bits, "symmetric": symmetric, "actorder": actorder}
    return Format(_compressed("pack-quantized", **weights), pack, kept_as)


def _fp8(ending, block, random, shape):
    codes, spans = random.normal(0, 100, shape).clip(-448, 448).astype(FP8), np.minimum(block or shape, shape)
    scales = random.uniform(1e-3, 2e-3, -(-np.array(shape) // spans)).astype(np.float32 if block else BF16)
    spread = scales.astype(np.float32).repeat(spans[0], 0).repeat(spans[1], 1)[: shape[0], : shape[1]]
    return {"": codes, ending: scales if block else scales.reshape(())}, codes.astype(np.float32) * spread


def _mxfp4(random, shape):
    codes = random.integers(0, 16, (shape[0], shape[1] // 32, 32), np.uint8)
    exponents = random.integers(121, 124, codes.shape[:2], np.uint8)
    floats = np.ldexp(_FP4[codes], exponents[..., None].astype(int) - 127).reshape(shape)
    return {"_blocks": codes[..., ::2] | codes[..., 1::2] << 4, "_scales": exponents}, floats


FORMATS = {
    "mxfp4": Format({"quant_method": "mxfp4"}, _mxfp4, "MXFP4", r"experts\.\w+_proj$"),
    "fp8 blocks": Format({"quant_method": "fp8", "weight_block_size": [24, 40]}, partial(_fp8, "_scale_inv", (24, 40))),
    "fp8 tensors": Format({"quant_method": "fp8", "weight_block_size": None}, partial(_fp8, "_scale_inv", None)),
    "fp8 channels": Format(
        _compressed("float-quantized", type="float", num_bits=8, strategy="channel"), partial(_fp8, "_scale", (1, 999))
    ),
    "awq": Format({"quant_method": "awq", "version": "GEMM", "bits": 4, "group_size": 32}, _awq, "Q5_0"),
    "gptq": _gptq("Q4_0"),
    "gptq asymmetric": _gptq("Q5_0", sym=False, group_size=64),
    "gptq v2 rows": _gptq("Q5_0", sym=False, group_size=-1, desc_act=True, checkpoint_format="gptq_v2"),
    "gptq int8": _gptq("Q8_0", bits=8),
    "gptq int8 asymmetric": _gptq(None, bits=8, sym=False),
    "gptq reordered": _gptq(None, desc_act=True),
    "packed": _packed("Q4_0"),
    "packed asymmetric": _packed("Q5_0", symmetric=False),
    "packed int8 rows": _packed("Q8_0", bits=8, group=-1),
    "packed int8 asymmetric": _packed(None, bits=8, symmetric=False),
    "packed short groups": _packed(None, group=16),
    "packed reordered": _packed(None, actorder="group"),
}


def save(tensors, path):
    """The library's numpy side has no FP8."""
    entries, start = {}, 0
    for name, tensor in tensors.items():
        entries[name] = Entry(_TYPES[tensor.dtype.name], tensor.shape, start, tensor.nbytes)
        start += tensor.nbytes
    path.write_bytes(header_of(entries) + b"".join(tensor.tobytes() for tensor in tensors.values()))


def rewrite(folder, change):
    """`change` takes each tensor's name and floats, and returns the tensors to store and their floats, or None.

    Return the twin's folder, and all that is now stored.
    """
    twin = shutil.copytree(folder, folder.with_name(f"{folder.name}-twin"))
    everything, files = {}, {}
    for path in sorted(folder.glob("*.safetensors")):
        stored, floats = {}, load_file(path)
        for name, tensor in floats.items():
            own, floats[name] = change(name, tensor) or ({name: tensor}, tensor)
            stored |= own
        save(stored, path)
        save(floats, twin / path.name)
        everything |= stored
        files |= dict.fromkeys(stored, path.name)
    if (index := folder / "model.safetensors.index.json").exists():
        index.write_text(json.dumps({"weight_map": files}))
    return twin, everything


def quantize(folder, name, left=r"layers\.1\.self_attn\.o_proj"):
    """`rewrite` it in one of `FORMATS`. The modules that match `left` stay floats."""
    stored_as, random = FORMATS[name], np.random.default_rng(0)

    def change(name, tensor):
        if not re.search(stored_as.modules, name) or re.search(left, name):
            return None
        if tensor.ndim == 2:
            own, floats = stored_as.pack(random, tensor.shape)
        else:
            axes = (0, 2, 1) if stored_as.kept_as == "MXFP4" else (0, 1, 2)
            each, floats = zip(*(stored_as.pack(random, one.shape) for one in tensor.transpose(axes)), strict=True)
            own, floats = (
                {key: np.stack([one[key] for one in each]) for key in each[0]},
                np.stack(floats).transpose(axes),
            )
        module = name.removesuffix(".weight")
        return {(module if key.startswith(".") else name) + key: value for key, value in own.items()}, floats

    rewritten = rewrite(folder, change)
    edit_json(folder / "config.json", quantization_config=stored_as.section)
    return rewritten
