"""Grouped-query attention, with any norms of its heads and any gate."""

import numpy as np
from torch import Tensor

from infercore.models import AttentionSpec
from infercore_torch.layers import Caches
from infercore_torch.weights import HeadNorms, LayerLoader


class AttentionLayer:
    def __init__(self, spec: AttentionSpec, load: LayerLoader) -> None:
        self._index, self._qkv, self._out = load.index, load.matmul("qkv"), load.matmul("attention_out")
        self._gate = load.matmul("gate") if load.has("gate") else None
        self._norms = None
        if load.has("query_norm"):
            counts = {"query_norm": spec.heads, "key_norm": spec.kv_heads}
            gains = np.concatenate([np.tile(load.read(name), (count, 1)) for name, count in counts.items()])
            self._norms = HeadNorms(load.floats(gains), load.epsilon)

    def __call__(self, x: Tensor, caches: Caches) -> Tensor:
        mixed = caches.attend(self._index, self._qkv(x), self._norms)
        return self._out(mixed if self._gate is None else mixed.mul_(self._gate(x).sigmoid_()))
