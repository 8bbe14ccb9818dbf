"""Decides whether this node can take a job, and with which engine."""

from dataclasses import dataclass

from infercore.cluster.errors import NodeError, plain
from infercore.cluster.weights.shard_fetcher import ShardFetcher
from infercore.cluster.wire import node_pb2 as pb
from infercore.cluster.wire.jobs import bounds_of
from infercore.cluster.wire.steps import Bounds
from infercore.engine import EngineConfig
from infercore.models.model import CheckpointModel, EngineModel, Model
from infercore.plugins import EngineSpec, Registry
from infercore.plugins.choice import EngineRequirements, EngineSelector
from infercore.plugins.configs import MAX_SEQUENCES, DeviceConfig, ModelConfig


@dataclass(frozen=True)
class AcceptedJob:
    """A job that this node can do. `fetcher` is None where there is nothing to fetch."""

    spec: EngineSpec
    model_config: ModelConfig
    config: EngineConfig
    n_layers: int
    bounds: Bounds
    fetcher: ShardFetcher | None


class JobAcceptor:
    """The node's own settings. With a `model`, it runs only that one, from its own copy. Its methods block."""

    def __init__(self, registry: Registry, engine: str | None, model: str | None, device_config: DeviceConfig) -> None:
        self.device_config, self.processors = device_config, registry.logit_processors
        self._registry, self._engines = registry, [engine] if engine else []
        self._own: Model | None = None
        selector = self._selector(None, None, None)  # so that a mistake shows before any head node comes
        (spec,) = selector.likely(model)
        if model is not None:
            self._own = (
                EngineModel(model, spec.models[model])
                if model in spec.models
                else CheckpointModel(model, registry.checkpoint(model))
            )
            selector.choose(self._own)
            _ = self._own.fingerprint  # a folder's is slow to read, and is kept

    def consider(self, job: pb.Job) -> AcceptedJob:
        """Raise an error that says why, unless this node can do the job."""
        label, is_built_in = plain(job.model), not job.HasField("checkpoint")
        dtype, quantize, kv_cache = job.dtype or None, job.quantize or None, job.kv_cache or None
        selector = self._selector(dtype, quantize, kv_cache)
        (spec,) = selector.likely(label if is_built_in else None)
        if not (label in spec.models if is_built_in else spec.reads_checkpoints):
            raise NodeError(f"The {spec.name} engine cannot run {label}.")
        fetcher = None
        if self._own is not None:
            model = self._own
        elif is_built_in:
            model = EngineModel(label, spec.models[label])
        else:
            fetcher = ShardFetcher(label, job.checkpoint, job.fingerprint, self._registry)
            model = CheckpointModel(fetcher.model_id, fetcher.checkpoint)
        if model.fingerprint != job.fingerprint:
            raise NodeError(
                f"The node has {model.id} at revision {model.fingerprint}, and the head has {label} at revision "
                f"{plain(job.fingerprint)}. Give both the same model, or start the node without --model."
            )
        model = model.for_context(job.max_context)
        (spec,) = selector.choose(model)
        if not (2 <= job.max_context <= model.context_length and 1 <= job.max_sequences <= MAX_SEQUENCES):
            raise NodeError(f"{label} cannot have {job.max_sequences} sequences of {job.max_context} tokens.")
        model_config = ModelConfig(
            model_id=model.id,
            checkpoint=model.checkpoint,
            dtype=dtype,
            quantize=quantize,
            kv_cache=kv_cache,
            max_context=job.max_context,
            max_sequences=job.max_sequences,
        )
        config, bounds = self.device_config.configure(spec, model_config), bounds_of(job, model, self.processors)
        return AcceptedJob(spec, model_config, config, model.n_layers, bounds, fetcher if spec.reads_weights else None)

    def _selector(self, dtype: str | None, quantize: str | None, kv_cache: str | None) -> EngineSelector:
        requirements = EngineRequirements(
            device=self.device_config.device,
            dtype=dtype,
            quantize=quantize,
            kv_cache=kv_cache,
            options=self.device_config.engine_options,
        )
        return EngineSelector(self._registry, self._engines, requirements)
