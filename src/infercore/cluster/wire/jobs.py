"""The job that a head puts to its nodes."""

from collections.abc import Mapping

from infercore.cluster.weights.weight_server import WeightServer
from infercore.cluster.wire import node_pb2 as pb
from infercore.cluster.wire.steps import Bounds
from infercore.contract import ModelInfo
from infercore.models import DecoderSpec
from infercore.plugins.configs import ModelConfig
from infercore.sampling import LogitProcessor


def encode_job(head: pb.Greeting, model_config: ModelConfig, model: WeightServer | ModelInfo) -> pb.Job:
    return pb.Job(
        head=head,
        model=model_config.model_id.encode(errors="replace").decode(),
        fingerprint=built_in_fingerprint(model_config.model_id, model)
        if isinstance(model, ModelInfo)
        else model.fingerprint,
        checkpoint=None if isinstance(model, ModelInfo) else model.describe(),
        dtype=model_config.dtype,
        quantize=model_config.quantize,
        max_context=model_config.max_context,
        max_sequences=model_config.max_sequences,
    )


def built_in_fingerprint(model_id: str, model: ModelInfo) -> str:
    return f"{model_id}-{model.n_layers}-{model.vocab_size}"


def bounds_of(job: pb.Job, shape: DecoderSpec | ModelInfo, processors: Mapping[str, LogitProcessor]) -> Bounds:
    return Bounds(
        vocab_size=shape.vocab_size,
        hidden_size=shape.hidden_size if isinstance(shape, DecoderSpec) else None,
        max_context=job.max_context,
        max_sequences=job.max_sequences,
        processors=processors,
    )
