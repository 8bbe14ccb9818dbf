"""What an engine is given when it is made."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from infercore.contract import ConfigError, Group
from infercore.engine.sizes import format_size
from infercore.models import AttentionSpec, Checkpoint
from infercore.models.checkpoint import largest_block, sliced
from infercore.models.slices import Slicer

SHORTEST_USEFUL_CONTEXT = 256

_LOWER = "a lower precision with --quantize"


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The user's settings for one stage. None leaves a choice to the engine.

    Attributes:
        checkpoint: None for a model that the engine's own plugin describes.
        kv_cache: One of the engine's `kv_caches`, in place of the type that its precision implies.
        memory: The user's limit, in bytes, on this stage's weights and cache together.
        free_memory: This stage's share of the host's free memory, in bytes.
        device_share: The part of a device's free memory that this stage may take. Later stages need the rest.
        max_context: No sequence grows longer than this.
        max_sequences: No more sequences than this are cached at once, but for any `CacheLayout.spare_sequences`.
        cache_dir: Where to keep files, such as converted weights, that can be made again.
        options: The `--engine-option` values whose names the plugin declared.
        snapshots: Whether the caller asks for snapshots, as the scheduler does. If not, an engine keeps every
            position of its windows, and neither forks nor rewinds recurrent state.
        group: This engine's place in a stage that several share. Only one that declares `tensor_parallel` has any.
    """

    model_id: str
    checkpoint: Checkpoint | None = None
    device: str | None = None
    dtype: str | None = None
    quantize: str | None = None
    kv_cache: str | None = None
    threads: int
    memory: int | None = None
    free_memory: int
    device_share: float = 1.0
    max_context: int
    max_sequences: int
    cache_dir: Path
    options: Mapping[str, str] = field(default_factory=dict)
    snapshots: bool = False
    group: Group | None = None

    @property
    def is_follower(self) -> bool:
        """Whether it is in a group that another member leads."""
        return self.group is not None and self.group.rank > 0

    def sliced(self, *, deals_experts: bool = True) -> "EngineConfig":
        """Return the config whose checkpoint has only this member's slice. Outside a group, that is this one.

        Its layers are narrower, and give parts of a sum. Unless it `deals_experts` out whole, each is cut as an MLP is.
        """
        if self.group is None or self.checkpoint is None:
            return self
        slicer = Slicer(self.group.rank, self.group.shares, largest_block(self.checkpoint), deals_experts)
        return replace(self, checkpoint=sliced(self.checkpoint, slicer))

    @property
    def is_encoder(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.spec.is_encoder

    def kept_window(self, attention: AttentionSpec) -> int | None:
        """Return how many of a sequence's last positions such a layer must keep after a row. None is all of them."""
        window = attention.window
        return window if self.snapshots and window is not None and window < self.max_context else None

    def kv_capacity(self, fixed_bytes: int, bytes_per_token: int, device_memory: int | None = None) -> int:
        """Return how many positions to cache beside `fixed_bytes` of weights and workspace, if all layers are alike.

        They are in host memory, unless `device_memory` gives the bytes that are free on a device.
        """
        least, whole = (bytes_per_token * min(self.max_context, n) for n in (SHORTEST_USEFUL_CONTEXT, 2**31))
        fitting = self.cache_budget(fixed_bytes, least, whole, device_memory) // bytes_per_token
        return min(fitting, self.max_context * self.max_sequences)

    def cache_budget(self, fixed_bytes: int, least: int, context: int, device_memory: int | None = None) -> int:
        """Return the bytes for a cache that needs at `least` so many, and `context` for one whole context."""
        on_host = device_memory is None
        free = self.free_memory if device_memory is None else int(device_memory * self.device_share)
        budget = free if self.memory is None else min(self.memory, free)
        if (needed := fixed_bytes + least) > budget:
            limit = "--memory allows" if budget == self.memory else "this machine has" if on_host else "the device has"
            is_quantised = self.checkpoint is not None and self.checkpoint.block_formats
            less = "a file of a smaller type, --quantize for any weights that are unpacked" if is_quantised else _LOWER
            raise ConfigError(
                f"{self.model_id} needs {format_size(needed)} of memory, and {limit} {format_size(budget)}. "
                f"Allow more, or choose {less}, or a smaller model."
            )
        room = budget - fixed_bytes
        if self.memory is None and on_host:  # other programs keep half of what is left, unless one context needs it
            return max(room // 2, min(room, context))
        return room
