"""The model's settings and each machine's own, which together make an `EngineConfig`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from infercore.engine import EngineConfig, machine
from infercore.models import Checkpoint
from infercore.plugins import EngineSpec

MAX_SEQUENCES = 4096


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The settings that every stage shares. `checkpoint` is None for a model that an engine has built in."""

    model_id: str
    checkpoint: Checkpoint | None
    dtype: str | None
    quantize: str | None
    kv_cache: str | None = None
    max_context: int
    max_sequences: int


@dataclass(frozen=True, kw_only=True)
class DeviceConfig:
    """The settings that each machine has for itself."""

    device: str | None = None
    threads: int
    memory: int | None = None
    engine_options: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def host_bandwidth(self) -> float:
        return machine.read_bandwidth(self.threads)

    def configure(self, spec: EngineSpec, model_config: ModelConfig) -> EngineConfig:
        """Return the settings of a stage that has all of this to itself."""
        return EngineConfig(
            **vars(model_config),
            snapshots=True,
            device=self.device,
            threads=self.threads,
            memory=self.memory,
            free_memory=machine.free_memory(),
            cache_dir=machine.cache_dir() / spec.name,
            options={name: str(value) for name, value in self.engine_options.items() if name in spec.options},
        )
