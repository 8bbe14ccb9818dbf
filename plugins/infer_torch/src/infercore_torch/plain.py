"""The plain path: torch's own operators and a contiguous cache, on any device. The host samples."""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from infercore import Batch, EngineConfig, Shard
from infercore.contract import Array
from infercore_torch.attentions import Attention
from infercore_torch.contiguous import GROWTH, ContiguousCache
from infercore_torch.engine import TorchEngine
from infercore_torch.kernels import reference
from infercore_torch.matmul import Matmul, packed_matmul
from infercore_torch.packing import Packed
from infercore_torch.precision import Precision

# Not cuDNN, which makes a new plan for each length, and so for each token.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class PlainEngine(TorchEngine):
    _cache: ContiguousCache

    def __init__(self, config: EngineConfig, device: torch.device, precision: Precision) -> None:
        super().__init__(config, device, precision, reference)
        self.prefill_chunk = 256  # the attention's mask and scores grow with it
        if device.type == "cpu":  # its attention is several times faster in float32, which is worth the larger cache
            self.cache_dtype = torch.float32

    def packed_matmul(self, matrix: Packed) -> Matmul:
        return packed_matmul(matrix)

    def reserved_bytes(self, bytes_per_token: int) -> int:
        if self.device.type == "cpu":  # there, room that was never written takes no memory
            return 0
        scores = 2 * 4 * self.spec.attention.heads * self.prefill_chunk * self.config.max_context  # if not fused
        return bytes_per_token * GROWTH * self.config.max_sequences + scores

    def start(self, shard: Shard, kv_tokens: int, attentions: list[Attention]) -> None:
        self._cache = ContiguousCache(attentions, self.cache_dtype, self.device)

    def compute(self, batch: Batch, wanted: Array) -> Tensor:
        indexes = np.concatenate([np.arange(row.start, row.start + row.length) for row in batch.rows])
        positions = torch.tensor(indexes, device=self.device)
        if batch.hidden is None:
            residual = self.decoder.embed(torch.tensor(batch.tokens.tolist(), device=self.device), positions)
        else:
            residual = torch.from_numpy(np.array(batch.hidden, np.float32, order="C")).to(self.device)
        chosen = None if len(wanted) == len(residual) else torch.tensor(wanted, device=self.device)
        with sdpa_kernel(_BACKENDS) if self.device.type == "cuda" else nullcontext():
            return self.decoder.run(residual, self._cache.attention(batch.rows, positions), chosen)

    def copy_cache(self, source: str, target: str, length: int) -> None:
        self.guarded(self._cache.copy, source, target, length)

    def move_cache(self, source: str, target: str, length: int) -> None:
        self.guarded(self._cache.move, source, target, length)

    def drop_cache(self, sequence_id: str) -> None:
        self.guarded(self._cache.drop, sequence_id)

    def unload(self) -> None:
        self.guarded(vars(self).pop, "_cache", None)
        super().unload()
