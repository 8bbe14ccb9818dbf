"""The job that the head node puts to its nodes."""

from collections.abc import Mapping

from infercore.cluster.weights.weight_server import WeightServer
from infercore.cluster.wire import node_pb2 as pb
from infercore.cluster.wire.steps import Bounds
from infercore.models.model import Model
from infercore.plugins.configs import ModelConfig
from infercore.sampling import LogitProcessor


def encode_job(head: pb.Greeting, model_config: ModelConfig, model: Model, weights: WeightServer | None) -> pb.Job:
    """Describe the model and its precision. This blocks, since a folder's fingerprint is read from its files."""
    return pb.Job(
        head=head,
        model=model_config.model_id.encode(errors="replace").decode(),
        fingerprint=model.fingerprint,
        checkpoint=weights.describe() if weights else None,
        dtype=model_config.dtype,
        quantize=model_config.quantize,
        kv_cache=model_config.kv_cache,
        max_context=model_config.max_context,
        max_sequences=model_config.max_sequences,
    )


def bounds_of(job: pb.Job, model: Model, processors: Mapping[str, LogitProcessor]) -> Bounds:
    return Bounds(
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        max_context=job.max_context,
        max_sequences=job.max_sequences,
        n_layers=model.n_layers,
        processors=processors,
    )
