"""Where MLX can compute, and how arrays get there and back."""

import time

import mlx.core as mx
import numpy as np

from infercore import ConfigError
from infercore.contract import Array

_PROBE_BYTES, _PROBE_ROUNDS = 2**28, 5
_SPARE_BYTES = 2**28


def available() -> dict[str, mx.Device]:
    """By their `--device` names, the best first."""
    return ({"metal": mx.Device(mx.gpu)} if mx.metal.is_available() else {}) | {"cpu": mx.Device(mx.cpu)}


def resolve(name: str | None) -> tuple[str, mx.Device]:
    devices = available()
    if (name := name or next(iter(devices))) not in devices:
        raise ConfigError(f"The mlx engine has no device {name!r} here. It has: {', '.join(devices)}.")
    return name, devices[name]


def wire_memory() -> None:
    """Keep as much resident as Metal recommends. macOS would otherwise page a large model's weights in at each step."""
    mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))


def trim_freed_buffers() -> None:
    """MLX keeps a freed buffer for another of its size, which a growing KV cache never asks for again."""
    if mx.get_cache_memory() > _SPARE_BYTES:
        mx.clear_cache()


def from_host(array: Array, dtype: mx.Dtype) -> mx.array:
    if array.dtype.name == "bfloat16":  # numpy cannot describe it to MLX
        return mx.array(np.ascontiguousarray(array).view(np.uint16)).view(mx.bfloat16).astype(dtype)
    return mx.array(np.ascontiguousarray(array, np.float32 if array.dtype == np.float64 else None)).astype(dtype)


def to_host(array: mx.array) -> Array:
    return np.array(array.astype(mx.float32))


def read_bandwidth(free_memory: int) -> float:
    """The bytes that the current device reads in a second, in the best round."""
    mx.eval(data := mx.ones(max(min(_PROBE_BYTES, free_memory // 4) // 4, 1)))
    seconds = []
    for _ in range(_PROBE_ROUNDS):
        started = time.perf_counter()
        mx.eval(data.sum())
        seconds.append(time.perf_counter() - started)
    return data.nbytes / min(seconds)
