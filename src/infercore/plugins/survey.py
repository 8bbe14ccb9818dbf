"""Works out what this machine can offer for a model, without loading it."""

import asyncio
from dataclasses import dataclass

from infercore.contract import Costs, EngineError
from infercore.engine import EngineConfig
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


async def survey(spec: EngineSpec, model_config: ModelConfig, device_config: DeviceConfig) -> Offer:
    config = device_config.configure(spec, model_config)
    with blamed_on(spec):
        engine = await asyncio.to_thread(spec.create, config)  # this imports its framework
        try:
            costs = await engine.estimate() or _guess(config)
        finally:
            await engine.close()
    if not isinstance(costs, Costs) or costs.layer_bytes < 1:
        raise EngineError(f"The {spec.name} engine's estimate must be Costs with a layer's size, not {costs!r}.")
    free = config.free_memory if costs.device_memory is None else costs.device_memory
    return Offer(
        engine=spec.name,
        memory=free if config.memory is None else min(free, config.memory),
        bandwidth=costs.bandwidth or await asyncio.to_thread(lambda: device_config.host_bandwidth),
        costs=costs,
    )


def _guess(config: EngineConfig) -> Costs:
    """For an engine that does not say. Nothing is known of a built-in model, so it is taken to fit anywhere."""
    if config.checkpoint is None:
        return Costs(layer_bytes=1, bandwidth=1e6)
    spec = config.checkpoint.spec
    floats = 2 if config.dtype in ("float16", "bfloat16") else 4
    each = {"int8": 1.25, "int4": 0.75}.get(config.quantize or "none", floats)  # with room for the scales
    table = int(spec.vocab_size * spec.hidden_size * each)
    return Costs(
        layer_bytes=int(spec.layer_parameters * each),
        idle_bytes=int(spec.idle_parameters * each),
        head_bytes=table,
        first_bytes=table,
        cache_bytes=2 * spec.attention.kv_size * floats,
        device=config.device or "cpu",
    )
