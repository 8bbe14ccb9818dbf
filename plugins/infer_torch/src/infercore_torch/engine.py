"""What the plain and the tuned path share: loading, the memory budget, and the edges of a forward pass."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from infercore import Batch, Capabilities, EngineConfig, EngineError, Shard, TunedEngine
from infercore.contract import Array, Costs, DeviceFigures
from infercore_torch import devices
from infercore_torch.arena import Arena
from infercore_torch.attentions import Attention, attentions_of
from infercore_torch.decoder import Decoder
from infercore_torch.kernels import Kernels
from infercore_torch.matmul import Matmul
from infercore_torch.packing import Packed
from infercore_torch.precision import Precision
from infercore_torch.weights import Loader

_Result = TypeVar("_Result")


class TorchEngine(TunedEngine):
    """A subclass brings the KV cache. Whatever touches a tensor runs inside `guarded`."""

    decoder: Decoder

    def __init__(self, config: EngineConfig, device: torch.device, precision: Precision, kernels: Kernels) -> None:
        super().__init__(config)
        self.device, self.precision, self.kernels = device, precision, kernels
        self.spec = self.checkpoint.spec
        self.prefill_chunk = 1024
        self.cache_dtype = precision.dtype

    @abstractmethod
    def packed_matmul(self, matrix: Packed) -> Matmul: ...

    @abstractmethod
    def reserved_bytes(self, bytes_per_token: int) -> int:
        """What this path needs beside the weights, the activations and the cached positions. It is linear."""

    @abstractmethod
    def start(self, shard: Shard, kv_tokens: int, attentions: list[Attention]) -> None:
        """Make the cache, once the decoder is loaded."""

    @abstractmethod
    def compute(self, batch: Batch, wanted: Array) -> Tensor:
        """What `forward` returns, still on the device."""

    def costs(self) -> Costs:
        costs = self._sizes()
        if costs.device_memory is None:
            return costs
        return replace(costs, bandwidth=self.guarded(devices.probe_bandwidth, self.device, costs.device_memory))

    def prepare(self, shard: Shard) -> Capabilities:
        torch.set_num_threads(self.config.threads)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        costs, layers, is_last = self._sizes(), shard.get_layer_count(), shard.is_last_layer()
        fixed = costs.memory(layers, first=shard.is_first_layer(), last=is_last)
        kv_tokens = self.config.kv_capacity(fixed, layers * costs.cache_bytes, costs.device_memory)
        self.guarded(self._load, shard, kv_tokens)
        return Capabilities(
            kv_tokens=kv_tokens,
            prefill_chunk=self.prefill_chunk,
            fork=True,
            rewind=True,
            reads_checkpoint=True,
            device=str(self.device),
            precision=self.precision.name,
            weight_bytes=layers * (self._layer_bytes - costs.idle_bytes) + is_last * costs.head_bytes,
        )

    def forward(self, batch: Batch, wanted: Array) -> Array:
        self.check_inputs(batch)
        return self.guarded(lambda: self.compute(batch, wanted).to("cpu", copy=True).float().numpy())

    def probe_device(self) -> DeviceFigures | None:
        return self.guarded(devices.measure, self.device, self.config.free_memory)

    def unload(self) -> None:
        # A device that has failed must not keep the host from shutting down.
        with devices.lock(self.device), suppress(RuntimeError):
            vars(self).pop("decoder", None)
            devices.return_unused_memory(self.device)

    def guarded(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        """Run `work`. If the memory runs out, give back what it took, and say what the user can do."""
        try:
            with devices.lock(self.device), torch.inference_mode():
                return work(*arguments)
        except Exception as error:
            if not devices.is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback would keep the failed pass's tensors alive.
        with devices.lock(self.device):
            devices.return_unused_memory(self.device)
        raise EngineError(
            f"The memory of {self.device} ran out. Leave more of it free with --memory, or lower --max-sequences."
        )

    def _load(self, shard: Shard, kv_tokens: int) -> None:
        weights = Loader(self.checkpoint, self.precision, Arena(self.device), self.packed_matmul).load(shard)
        self.decoder = Decoder(weights, self.spec, self.kernels)
        attentions = attentions_of(self.spec, shard, self.config.max_context, self.device)
        devices.return_unused_memory(self.device)
        self.start(shard, kv_tokens, attentions)

    @property
    def _layer_bytes(self) -> int:
        return self.precision.bytes_of(self.spec.layer_parameters, self.precision.bits)

    def _sizes(self) -> Costs:
        spec, config = self.spec, self.config
        table = self.precision.bytes_of(spec.vocab_size * spec.hidden_size, self.precision.table_bits)
        cache = 2 * spec.attention.kv_size * self.cache_dtype.itemsize
        # An estimate of the largest step's activations, and the rotary tables.
        tokens = min(self.prefill_chunk + config.max_sequences, config.max_context * config.max_sequences)
        width = 2 * (spec.activation_width + spec.hidden_size)
        workspace = 4 * (tokens * width + (1 + bool(spec.local_layers)) * config.max_context * spec.attention.head_dim)
        return Costs(
            layer_bytes=self._layer_bytes + self.reserved_bytes(cache) - self.reserved_bytes(0),
            idle_bytes=self.precision.bytes_of(spec.idle_parameters, self.precision.bits),
            head_bytes=table,
            first_bytes=table,
            last_bytes=4 * tokens * spec.vocab_size,
            tied_bytes=table * (spec.names.head == spec.names.embedding),
            stage_bytes=workspace + self.reserved_bytes(0),
            cache_bytes=cache,
            device=str(self.device),
            device_memory=devices.free_memory(self.device, int(config.free_memory / config.device_share)),
        )
