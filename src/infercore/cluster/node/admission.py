"""Decides whether this node can take a job, and with which engine."""

from dataclasses import dataclass

from infercore.cluster.errors import NodeError, plain
from infercore.cluster.weights.shard_fetcher import ShardFetcher
from infercore.cluster.wire import node_pb2 as pb
from infercore.cluster.wire.jobs import bounds_of, built_in_fingerprint
from infercore.cluster.wire.steps import Bounds
from infercore.contract import ModelInfo
from infercore.engine import EngineConfig
from infercore.models import Checkpoint
from infercore.plugins import EngineSpec, Registry
from infercore.plugins.choice import EngineRequirements, choose_engines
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
        self._registry, self._engines, self._model = registry, [engine] if engine else [], model
        spec = self._choose(model, None, None)  # so that a mistake shows before any head comes
        self._own = None if model is None or model in spec.models else Checkpoint(model, registry.families)
        self._own_fingerprint = self._own and self._own.fingerprint

    def consider(self, job: pb.Job) -> AcceptedJob:
        """Raise an error that says why, unless this node can do the job."""
        label, dtype, quantize = plain(job.model), job.dtype or None, job.quantize or None
        is_built_in = not job.HasField("checkpoint")
        spec = self._choose(label if is_built_in else None, dtype, quantize)
        if not (label in spec.models if is_built_in else spec.reads_checkpoints):
            raise NodeError(f"The {spec.name} engine cannot run {label}.")
        model: Checkpoint | ModelInfo
        model_id, fetcher = self._model or label, None
        if self._own is not None:
            model, fingerprint = self._own, self._own_fingerprint
        elif model_id in spec.models and (is_built_in or self._model):
            model = spec.models[model_id]
            fingerprint = built_in_fingerprint(model_id, model)
        else:
            fetcher = ShardFetcher(label, job.checkpoint, job.fingerprint, self._registry.families)
            model, model_id, fingerprint = fetcher.checkpoint, fetcher.model_id, job.fingerprint
        if fingerprint != job.fingerprint:
            raise NodeError(
                f"The node has {model_id} at revision {fingerprint}, and the head has {label} at revision "
                f"{plain(job.fingerprint)}. Give both the same model, or start the node without --model."
            )
        if not spec.reads_weights:
            fetcher = None
        shape = model.spec if isinstance(model, Checkpoint) else model
        if not (2 <= job.max_context <= shape.context_length and 1 <= job.max_sequences <= MAX_SEQUENCES):
            raise NodeError(f"{label} cannot have {job.max_sequences} sequences of {job.max_context} tokens.")
        model_config = ModelConfig(
            model_id=model_id,
            checkpoint=model if isinstance(model, Checkpoint) else None,
            dtype=dtype,
            quantize=quantize,
            max_context=job.max_context,
            max_sequences=job.max_sequences,
        )
        bounds = bounds_of(job, shape, self.processors)
        return AcceptedJob(
            spec, model_config, self.device_config.configure(spec, model_config), shape.n_layers, bounds, fetcher
        )

    def _choose(self, model: str | None, dtype: str | None, quantize: str | None) -> EngineSpec:
        requirements = EngineRequirements(
            device=self.device_config.device, dtype=dtype, quantize=quantize, options=self.device_config.engine_options
        )
        return choose_engines(self._registry, self._engines, model, requirements)[0]
