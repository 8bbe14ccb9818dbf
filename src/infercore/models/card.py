"""What lists of models say about each."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace

from infercore.models.checkpoint import files_of
from infercore.models.model import Model
from infercore.models.pooler import Task


@dataclass(frozen=True, kw_only=True)
class Card:
    """`size` is the bytes of the weights' files, and `modified` their latest time. A built-in model has none."""

    task: Task
    context_length: int
    digest: str
    family: str = ""
    format: str = ""
    precision: str = ""
    parameters: int = 0
    n_layers: int
    hidden_size: int | None
    size: int = 0
    modified: float = 0


def card_of(model: Model, context_length: int | None = None) -> Card:
    """It reads no weights, and downloads nothing."""
    checkpoint = model.checkpoint
    card = Card(
        task=model.task,
        context_length=context_length or (model.pooler.max_length if model.pooler else model.context_length),
        digest=hashlib.sha256((checkpoint.revision if checkpoint else model.fingerprint).encode()).hexdigest(),
        n_layers=model.n_layers,
        hidden_size=model.hidden_size,
    )
    if checkpoint is None:
        return card
    spec, files = checkpoint.spec, []
    with suppress(OSError):  # they may have been deleted since
        files = [file.stat() for file in files_of(checkpoint)]
    tables = 1 if spec.pools or spec.names.head == spec.names.embedding else 2
    return replace(
        card,
        family=checkpoint.model_type,
        format=checkpoint.format,
        precision=next((each.name for each in checkpoint.block_formats), checkpoint.quant_method or checkpoint.dtype),
        parameters=sum(layer.parameters for layer in spec.layers) + tables * spec.vocab_size * spec.hidden_size,
        size=sum(file.st_size for file in files),
        modified=max((file.st_mtime for file in files), default=0),
    )
