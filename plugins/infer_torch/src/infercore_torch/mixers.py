"""A shard's layers, grouped by what their caches hold."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from infercore import EngineConfig, Shard
from infercore.models import AttentionSpec, DecoderSpec, GatedDeltaNetSpec


@dataclass(frozen=True, eq=False)
class AttentionGroup:
    """The `layers` that have one `spec`.

    Attributes:
        rotary: The RoPE table, float32 `[context, 2, rotated dimensions / 2]`: the cosines, and then the sines.
        kept: How many of a sequence's last positions are kept after a row. None is all.
    """

    spec: AttentionSpec
    layers: tuple[int, ...]
    rotary: Tensor | None
    kept: int | None


@dataclass(frozen=True)
class Mixers:
    attention: tuple[AttentionGroup, ...]
    recurrent: dict[int, GatedDeltaNetSpec]

    @classmethod
    def of(cls, spec: DecoderSpec, shard: Shard, config: EngineConfig, device: torch.device) -> "Mixers":
        mixers = {index: spec.layers[index].mixer for index in shard.layers}

        def group(own: AttentionSpec) -> AttentionGroup:
            tables = None if own.rotary is None else np.stack(own.rotary.tables(config.max_context), 1)
            rotary = None if tables is None else torch.from_numpy(tables).to(device)
            layers = tuple(index for index, mixer in mixers.items() if mixer == own)
            return AttentionGroup(own, layers, rotary, config.kept_window(own))

        return cls(
            tuple(group(each) for each in dict.fromkeys(mixers.values()) if isinstance(each, AttentionSpec)),
            {index: each for index, each in mixers.items() if isinstance(each, GatedDeltaNetSpec)},
        )
