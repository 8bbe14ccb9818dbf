"""Works out what this machine can offer for a model, without loading it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from infercore.contract import Costs, EngineError, InferenceEngine
from infercore.engine import EngineConfig, Footprint
from infercore.plugins import EngineSpec
from infercore.plugins.configs import DeviceConfig, ModelConfig
from infercore.plugins.registry import blamed_on


@dataclass(frozen=True, kw_only=True)
class Offer:
    """`memory` is the bytes that the machine lends, and `bandwidth` the bytes of weights that it reads in a second."""

    engine: str
    memory: int
    bandwidth: float
    costs: Costs
    tensor_parallel: str | None = None


async def survey(spec: EngineSpec, model_config: ModelConfig, device_config: DeviceConfig) -> Offer:
    config = device_config.configure(spec, model_config)
    costs = await estimate(spec, config)
    return Offer(
        engine=spec.name,
        memory=usable_memory(costs, config),
        bandwidth=costs.bandwidth
        or await _speed(spec, config)
        or await asyncio.to_thread(lambda: device_config.host_bandwidth),
        costs=costs,
        tensor_parallel=spec.tensor_parallel,
    )


async def estimate(spec: EngineSpec, config: EngineConfig) -> Costs:
    async with _unloaded(spec, config) as engine:
        costs = await engine.estimate() or _guess(config)
    if not isinstance(costs, Costs) or costs.layer_bytes < 1:
        raise EngineError(f"The {spec.name} engine's estimate must be Costs with a layer's size, not {costs!r}.")
    if config.checkpoint is not None and len(costs.layers) not in (0, n_layers := config.checkpoint.spec.n_layers):
        raise EngineError(f"The {spec.name} engine's estimate has {len(costs.layers)} layers, not {n_layers}.")
    return costs


def usable_memory(costs: Costs, config: EngineConfig) -> int:
    free = config.free_memory if costs.device_memory is None else costs.device_memory
    return free if config.memory is None else min(free, config.memory)


async def _speed(spec: EngineSpec, config: EngineConfig) -> float | None:
    async with _unloaded(spec, config) as engine:
        return await engine.measure_speed()


@asynccontextmanager
async def _unloaded(spec: EngineSpec, config: EngineConfig) -> AsyncIterator[InferenceEngine]:
    with blamed_on(spec):
        engine = await asyncio.to_thread(spec.create, config)  # this imports its framework
        try:
            yield engine
        finally:
            await engine.close()


def _guess(config: EngineConfig) -> Costs:
    """For an engine that does not say. Nothing is known of a built-in model, so it is taken to fit anywhere."""
    if config.checkpoint is None:
        return Costs(layer_bytes=1, bandwidth=1e6)
    floats = 2 if config.dtype in ("float16", "bfloat16") else 4
    each = {"int8": 1.25, "int4": 0.75}.get(config.quantize or "none", floats)  # with room for the scales
    costs = Footprint(weight_size=each, table_size=each, kv_size=floats).costs(config.checkpoint.spec, config)
    # What it holds for a step, and whether it keeps a tied table once, are its own affair.
    return replace(costs, last_bytes=0, stage_bytes=0, tied_bytes=0, device=config.device or "cpu")
