"""Grouped-query attention, with any norms of its heads and any gate."""

import numpy as np
import torch
from torch import Tensor

from infercore.models import AttentionSpec
from infercore_torch.layers import Caches
from infercore_torch.weights import LayerLoader


class AttentionLayer:
    def __init__(self, spec: AttentionSpec, load: LayerLoader) -> None:
        self._index, self._epsilon = load.index, load.epsilon
        self._qkv, self._out = load.matmul("qkv"), load.matmul("attention_out")
        self._gate = load.matmul("gate") if load.has("gate") else None
        self._gains = None  # float32 `[heads + kv_heads, head_dim]`
        if load.has("query_norm"):
            counts = {"query_norm": spec.heads, "key_norm": spec.kv_heads}
            self._gains = load.floats(np.concatenate([np.tile(load.read(name), (n, 1)) for name, n in counts.items()]))

    def __call__(self, x: Tensor, caches: Caches) -> Tensor:
        qkv = self._qkv(x)
        if (gains := self._gains) is not None:
            heads = qkv.view(len(qkv), -1, gains.shape[1])[:, : len(gains)]
            heads.copy_(torch.rms_norm(heads.float(), gains.shape[1:], None, self._epsilon).mul_(gains))
        mixed = caches.attend(self._index, qkv)
        return self._out(mixed if self._gate is None else mixed.mul_(self._gate(x).sigmoid_()))
