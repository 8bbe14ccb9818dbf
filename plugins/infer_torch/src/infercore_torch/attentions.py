"""What each layer's attention needs beside the cache."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from infercore import Shard
from infercore.models import AttentionSpec, DecoderSpec


@dataclass(frozen=True, eq=False)
class Attention:
    """Layers that are alike share one. `rotary` is float32 `[context, 2, turned / 2]`: the cosines, then the sines."""

    spec: AttentionSpec
    rotary: Tensor | None


def attentions_of(spec: DecoderSpec, shard: Shard, context: int, device: torch.device) -> list[Attention]:
    """One for each layer of the shard."""

    def placed(own: AttentionSpec) -> Attention:
        if own.rotary is None:
            return Attention(own, None)
        return Attention(own, torch.from_numpy(np.stack(own.rotary.tables(context), 1)).to(device))

    kinds = {own: placed(own) for own in set(map(spec.attention_of, shard.layers))}
    return [kinds[spec.attention_of(layer)] for layer in shard.layers]
