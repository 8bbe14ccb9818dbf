"""What the plain and the tuned path share: loading, the memory budget, and the edges of a forward pass."""

import math
from abc import abstractmethod
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from infercore import Batch, Capabilities, EngineConfig, EngineError, Shard, TunedEngine
from infercore.contract import Array, CachePart, Costs, DeviceFigures, LayerCosts
from infercore.engine import Footprint
from infercore.models import AttentionSpec, LatentAttentionSpec
from infercore_torch import devices
from infercore_torch.arena import Arena
from infercore_torch.decoder import Decoder
from infercore_torch.group import ProcessGroup
from infercore_torch.kernels import Kernels
from infercore_torch.layers.latent_attention import PER_HEAD, per_head_dtype
from infercore_torch.mixers import Mixers, cached_mixer
from infercore_torch.precision import Precision
from infercore_torch.weights import Loader

_Result = TypeVar("_Result")
DRAFT_ROWS = 16
"""Beyond so many, looking for drafts takes the host longer than they save."""
_SPARE_SEQUENCES = 256
_CACHE_VERSION = 1  # of what `cache_views` returns


class TorchEngine(TunedEngine):
    """A subclass brings the caches, and amends `footprint`. Whatever touches a tensor runs inside `guarded`."""

    decoder: Decoder
    _group: ProcessGroup | None = None

    def __init__(self, config: EngineConfig, device: torch.device, precision: Precision, kernels: Kernels) -> None:
        super().__init__(config.sliced(deals_experts=False))  # a routed matmul has every expert
        self.device, self.precision, self.kernels = device, precision, kernels
        self.spec = self.checkpoint.spec
        self.attention_specs = {each for each in map(cached_mixer, self.spec.layers) if isinstance(each, AttentionSpec)}
        self.cache_dtype = precision.dtype
        self.footprint = Footprint(
            weight_size=precision.size_of(precision.bits),
            table_size=precision.size_of(precision.table_bits),
            block_sizes=precision.block_sizes,
            kv_size=precision.dtype.itemsize,
            prefill_chunk=1024,
            spare_sequences=_SPARE_SEQUENCES,
            trims_windows=True,
        )

    @abstractmethod
    def loader(self, arena: Arena) -> Loader[Any]: ...

    @abstractmethod
    def workspace_bytes(self) -> int:
        """What this path needs beside the weights, the activations and the caches."""

    @abstractmethod
    def layer_costs(self, costs: LayerCosts) -> LayerCosts:
        """Amend the estimator's figures for one layer."""

    @abstractmethod
    def start(self, shard: Shard, capabilities: Capabilities, mixers: Mixers) -> Capabilities:
        """Make the caches that the estimator has sized, once the decoder is loaded, and return what they hold."""

    @abstractmethod
    def compute(self, batch: Batch, wanted: Array) -> Tensor:
        """What `forward` returns, still on the device."""

    @abstractmethod
    def cache_views(self, name: str, part: CachePart) -> list[Tensor]:
        """Return views of all that holds a part of a sequence or a snapshot."""

    @abstractmethod
    def renew_cache(self, sequence_id: str, part: CachePart, length: int) -> None:
        """Give a sequence memory of its own for a part that is about to be imported."""

    def costs(self) -> Costs:
        costs = self._sizes()
        if costs.device_memory is None:
            return costs
        return replace(costs, bandwidth=self.guarded(devices.probe_bandwidth, self.device, costs.device_memory))

    def prepare(self, shard: Shard) -> Capabilities:
        torch.set_num_threads(self.config.threads)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        capabilities = self.footprint.capabilities(self._sizes(), shard, self.config)
        return self.guarded(
            self._load, shard, replace(capabilities, precision=self.precision.name, draft_rows=DRAFT_ROWS)
        )

    def forward(self, batch: Batch, wanted: Array) -> Array:
        self.check_inputs(batch)
        kept = slice(0 if self.config.is_follower else None)
        return self.guarded(lambda: self.run_pass(batch, wanted)[kept].to("cpu", copy=True).float().numpy())

    def run_pass(self, batch: Batch, wanted: Array) -> Tensor:
        """`compute`, in step with any group."""
        with self._group.in_step() if self._group else nullcontext():
            return self.compute(batch, wanted)

    def read_cache(self, name: str, part: CachePart) -> Array:
        def read() -> Array:
            views = self.cache_views(name, part)
            data = np.empty(sum(view.nbytes for view in views), np.uint8)
            for view, flat in zip(views, _shaped_like(views, data), strict=True):
                flat.copy_(view)
            return data

        return self.guarded(read)

    def write_cache(self, sequence_id: str, part: CachePart, data: Array, length: int) -> None:
        def write() -> None:
            self.renew_cache(sequence_id, part, length)
            views = self.cache_views(sequence_id, part)
            for view, flat in zip(views, _shaped_like(views, data), strict=True):
                view.copy_(flat)

        self.guarded(write)

    def probe_device(self) -> DeviceFigures | None:
        return self.guarded(devices.measure, self.device, self.config.free_memory)

    def unload(self) -> None:
        # A device that has failed must not keep the host from shutting down.
        with devices.lock(self.device), suppress(RuntimeError):
            if "decoder" in vars(self):
                vars(self).pop("decoder").close()
            if self._group is not None:
                self._group.close()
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

    def _load(self, shard: Shard, capabilities: Capabilities) -> Capabilities:
        self._group = ProcessGroup(self.config.group, self.device) if self.config.group else None
        self.decoder = Decoder(self.loader(Arena(self.device)), shard, self.kernels, self._group)
        mixers = Mixers.of(self.spec, shard, self.config, self.device)
        devices.return_unused_memory(self.device)
        kept = [group.kept for group in mixers.attention]
        cache_format = f"{_CACHE_VERSION} {type(self).__name__} {self.precision} {self.cache_dtype} {kept}"
        return self.start(shard, replace(capabilities, cache_format=cache_format), mixers)

    def _sizes(self) -> Costs:
        config = self.config
        costs = self.footprint.costs(self.spec, config)
        layers = (self._with_float_heads(index, self.layer_costs(each)) for index, each in enumerate(costs.layers))
        return replace(
            costs.with_layers(layers),
            stage_bytes=costs.stage_bytes + self._table_bytes() + self._input_bytes() + self.workspace_bytes(),
            device=str(self.device),
            device_memory=devices.free_memory(self.device, int(config.free_memory / config.device_share)),
        )

    def _table_bytes(self) -> int:
        """Count the tables of RoPE and of query scaling."""
        rotaries = {each.rotary for each in self.attention_specs if each.rotary}
        scaled = sum(each.query_scaling is not None for each in self.attention_specs)
        return 4 * self.config.max_context * (2 * sum(len(each.frequencies) for each in rotaries) + scaled)

    def _input_bytes(self) -> int:
        """Count a step's layer inputs twice: for the graphs' buffer, or for the copy that the host reads."""
        width = sum(each.input_size for each in self.spec.layers)
        tokens = self.footprint.prefill_chunk + self.config.max_sequences
        return 2 * 4 * tokens * (self.spec.hidden_size + width) if width else 0

    def _with_float_heads(self, index: int, costs: LayerCosts) -> LayerCosts:
        """The estimator has counted latent attention's `PER_HEAD` matrices as quantised like the others."""
        layer, footprint, more = self.spec.layers[index], self.footprint, 0.0
        for name in PER_HEAD if isinstance(layer.mixer, LatentAttentionSpec) else ():
            formats = [part.format.name for part in self.checkpoint.weights.blocks(name, index)]
            counted = footprint.block_sizes.get(formats[0], footprint.weight_size) if formats else footprint.weight_size
            more += math.prod(layer.shapes[name]) * (per_head_dtype(self.precision, self.device).itemsize - counted)
        return replace(costs, weight_bytes=costs.weight_bytes + int(more))


def _shaped_like(views: list[Tensor], data: Array) -> list[Tensor]:
    """Cut bytes into tensors, with no copy."""
    sizes = [view.nbytes for view in views]
    if sum(sizes) != len(data):
        raise EngineError(f"This part of a cache takes {sum(sizes)} bytes, not {len(data)}.")
    pieces = torch.from_numpy(data).split_with_sizes(sizes)
    return [piece.view(view.dtype).view(view.shape) for piece, view in zip(pieces, views, strict=True)]
