"""What the engine needs to know of a kind of mixer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from ctypes import Structure
from dataclasses import dataclass
from typing import Any, ClassVar

from infercore import EngineConfig
from infercore_native.cache import CacheNeed
from infercore_native.rope import RopeTables
from infercore_native.structures import PAGE


@dataclass(frozen=True)
class Settings:
    """What all the layers of a stage share. `kv_size` is the bytes of one number in the KV cache."""

    config: EngineConfig
    kv_size: int

    def page_bytes(self, numbers: int) -> int:
        """Of one KV head that keeps so many `numbers` for each position, and in int8 two float16 scales."""
        return PAGE * (numbers * self.kv_size + 4 * (self.kv_size == 1))


class Mixer(ABC):
    """One layer's mixer.

    Attributes:
        kernel: The name of its C function, a `Mixer` of decoder.h.
        scratch: How many floats of `Pass.scratch` it needs for each position.
        matmul_inputs: How many inputs of one position it multiplies at once, if that may be more than the hidden size.
        cache: What it keeps of a sequence.
        kv_source: The earlier layer whose cache it reads, if it has none of its own.
    """

    kernel: ClassVar[str]
    scratch: int
    matmul_inputs = 0
    cache: CacheNeed
    kv_source: int | None = None

    @abstractmethod
    def __init__(self, spec: Any, settings: Settings) -> None: ...

    @abstractmethod
    def described(self, weights: Mapping[str, Any], cache_offset: int, rope: RopeTables) -> Structure:
        """Return its kernel's second argument, given the layer's weights by name."""
