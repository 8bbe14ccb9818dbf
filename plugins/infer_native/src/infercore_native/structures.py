"""What the headers in c/ and c/decoder.c declare, field for field."""

import ctypes
from collections.abc import Mapping
from ctypes import POINTER, Structure, c_bool, c_float, c_int, c_int32, c_int64, c_void_p
from typing import Any, TypeVar

TILE, PANEL, GROUP, PLANES, BUNDLE, PAGE = 32, 16, 64, 8, 8, 64
ROOM_MULTIPLE, ROOM_BYTES = 256, 544  # so many of a matmul's inputs take at most that, once they are rounded
FLOAT_BITS = 32
ACTIVATIONS = {"silu": 1, "gelu": 2, "gelu_tanh": 3, "relu": 4, "swiglu_oai": 5}

_Structure = TypeVar("_Structure", bound=Structure)


def rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


def filled(kind: type[_Structure], weights: Mapping[str, Any], **others: Any) -> _Structure:
    """Return a structure with those of `weights` that it has a field for."""
    return kind(**{name: weights[name] for name, *_ in kind._fields_ if name in weights}, **others)


class Matrix(Structure):
    pass


Matrix._fields_ = (
    *fields(c_void_p, "data bias"),
    ("plane_bytes", c_int64),
    *fields(c_int32, "rows columns bits outputs version is_spread"),
    *fields(c_void_p, "round_runs block_rows"),
    ("next", POINTER(Matrix)),
)


class Matmul(Structure):
    _fields_ = (
        ("matrix", POINTER(Matrix)),
        *fields(c_void_p, "x y"),
        *fields(c_int, "count width"),
        ("blocks", c_void_p),
        ("activation", c_int),
        *fields(c_bool, "is_gated scales_y"),
        *fields(c_int, "x_stride y_stride first_tile"),
        ("cap", c_float),
        ("sources", c_void_p),
    )


class Norm(Structure):
    _fields_ = fields(c_void_p, "gain bias")


class Row(Structure):
    _fields_ = fields(c_void_p, "full_pages window_pages state_before state_after") + fields(c_int32, "start length")


class Rope(Structure):
    _fields_ = fields(c_void_p, "cosines sines") + fields(c_int32, "pairs half")


class Attention(Structure):
    _fields_ = (
        ("rope", POINTER(Rope)),
        ("sinks", c_void_p),
        ("cache_offset", c_int64),
        *fields(c_int32, "page_table heads kv_heads head_dim value_dim window is_latent item is_shared"),
        *fields(c_int32, "is_bidirectional scaling_period"),
        *fields(c_float, "scale scaling_beta"),
    )


class Ffn(Structure):
    _fields_ = (
        *fields(POINTER(Matrix), "mlp_in mlp_out"),
        *fields(Matrix, "router shared_in shared_out shared_gate"),
        *fields(Norm, "choice_bias expert_scales router_norm experts_norm experts_post_norm shared_post_norm"),
        *fields(c_int32, "activation is_gated experts chosen renormalise is_sigmoid groups chosen_groups"),
        *fields(c_int32, "first_held end_held"),
        ("scale", c_float),
    )


class Layer(Structure):
    _fields_ = (
        *fields(Norm, "attention_norm attention_post_norm mlp_norm mlp_post_norm"),
        *fields(c_void_p, "mixer mixer_weights"),
        ("attention_out", Matrix),
        ("ffn", Ffn),
        *fields(Matrix, "input_projection input_gate input_out"),
        *fields(Norm, "input_norm input_post_norm layer_scale"),
    )


class Model(Structure):
    _fields_ = (
        ("layers", POINTER(Layer)),
        ("final_norm", Norm),
        ("head", Matrix),
        *fields(c_int32, "layer_count vocab_size last_writer"),
        ("logit_cap", c_float),
    )


AllGather = ctypes.CFUNCTYPE(c_bool, c_int64)


class Group(Structure):
    _fields_ = (("all_gather", AllGather), ("parts", c_void_p), *fields(c_int32, "rank size bits"))


class Pass(Structure):
    _fields_ = (
        ("pool", c_void_p),
        ("rows", POINTER(Row)),
        *fields(c_void_p, "wanted logits embedded layer_inputs stream blocks normed update mixed scratch"),
        *fields(c_int32, "row_count count room wanted_count hidden_size is_centred is_stream_normed"),
        ("epsilon", c_float),
        ("group", Group),
    )


def declare(library: ctypes.CDLL) -> ctypes.CDLL:
    for name, result, *arguments in (
        ("open_pool", c_void_p, c_int),
        ("close_pool", None, c_void_p),
        ("pack", None, POINTER(Matrix), c_int, c_int, c_void_p, c_void_p),
        ("multiply", None, c_void_p, c_int, POINTER(Matmul)),
        ("run_pass", c_bool, POINTER(Model), POINTER(Pass)),
        ("encode_row", None, c_int, c_int, c_void_p, c_void_p),
        ("add_row", None, c_int, c_int, c_void_p, c_void_p),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
