"""The GGUF checkpoint format."""

from infercore import hookimpl
from infercore.models import CheckpointFormat
from infercore_gguf.blocks import QUANTISED
from infercore_gguf.contents import open_model
from infercore_gguf.location import present
from infercore_gguf.names import adapt

__all__: list[str] = []

INFERCORE_API_VERSION = 1


@hookimpl
def infercore_checkpoint_formats() -> list[CheckpointFormat]:
    return [CheckpointFormat("gguf", open_model, adapt, QUANTISED, present=present)]
