"""What c/kernels.h and c/decoder.c declare, field for field."""

import ctypes
from ctypes import POINTER, Structure, c_bool, c_float, c_int, c_int32, c_int64, c_void_p
from typing import Any

TILE, PANEL, GROUP, PLANES, BUNDLE, PAGE = 32, 16, 64, 8, 8, 64
BLOCK_BYTES = GROUP + 8
FLOAT_BITS = 32
ACTIVATIONS = {"silu": 1, "gelu": 2, "gelu_tanh": 3, "relu": 4}


def _of(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = _of(c_void_p, "data bias") + _of(c_int64, "plane_bytes") + _of(c_int32, "rows columns bits")


class Norm(Structure):
    _fields_ = _of(c_void_p, "gain bias")


class Row(Structure):
    _fields_ = _of(c_void_p, "pages") + _of(c_int32, "start length")


class Attention(Structure):
    _fields_ = (
        *_of(c_void_p, "cosines sines"),
        *_of(c_int32, "heads kv_heads head_dim turned window is_half"),
        ("scale", c_float),
    )


class Layer(Structure):
    _fields_ = (
        *_of(Norm, "attention_norm query_norm key_norm attention_post_norm mlp_norm mlp_post_norm"),
        *_of(Matrix, "qkv attention_out router"),
        *_of(POINTER(Matrix), "mlp_in mlp_out"),
        ("attention", POINTER(Attention)),
    )


class Model(Structure):
    _fields_ = (
        ("pool", c_void_p),
        ("layers", POINTER(Layer)),
        ("final_norm", Norm),
        ("head", Matrix),
        *_of(c_int32, "layer_count hidden_size mlp_size vocab_size activation is_gated is_centred"),
        *_of(c_int32, "experts chosen renormalise"),
        ("epsilon", c_float),
    )


class Pass(Structure):
    _fields_ = (
        ("rows", POINTER(Row)),
        *_of(c_void_p, "wanted stream logits blocks normed update projected attended shares dealt"),
        *_of(c_int32, "row_count count wanted_count"),
    )


def declare(library: ctypes.CDLL) -> ctypes.CDLL:
    for name, result, *arguments in (
        ("open_pool", c_void_p, c_int),
        ("close_pool", None, c_void_p),
        ("pack", None, POINTER(Matrix), c_int, c_int, c_void_p, c_void_p),
        ("run_pass", c_bool, POINTER(Model), POINTER(Pass)),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
