"""Grouped-query attention, with any norms of its heads, sinks and gate."""

import numpy as np
import torch
from torch import Tensor

from infercore.models import AttentionSpec
from infercore_torch.layers import Caches
from infercore_torch.weights import HeadNorms, LayerLoader


class AttentionLayer:
    def __init__(self, spec: AttentionSpec, load: LayerLoader) -> None:
        self._spec, self._epsilon = spec, load.epsilon
        self._index, self._qkv, self._out = load.index, load.matmul("qkv"), load.matmul("attention_out")
        self._gate = load.matmul("gate") if load.has("gate") else None
        self._sinks, self._norms = load.optional("sinks"), None
        if load.has("query_norm"):
            counts = {"query_norm": spec.heads, "key_norm": spec.kv_heads}
            gains = np.concatenate([np.tile(load.read(name), (counts[name], 1)) for name in filter(load.has, counts)])
            self._norms = HeadNorms(load.floats(gains), load.epsilon)

    def __call__(self, x: Tensor, caches: Caches) -> Tensor:
        spec, qkv = self._spec, self._qkv(x)
        if spec.value_norm and spec.kv_source is None:
            values = qkv[:, -spec.kv_size :].unflatten(1, (spec.kv_heads, -1))
            values.copy_(torch.rms_norm(values.float(), (spec.head_dim,), None, self._epsilon))
        mixed = caches.attend(self._index, qkv, self._norms, self._sinks)
        return self._out(mixed if self._gate is None else mixed.mul_(self._gate(x).sigmoid_()))
