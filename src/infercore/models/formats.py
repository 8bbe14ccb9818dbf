"""What a plugin gives to have the core read another kind of checkpoint than a folder of safetensors."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tokenizers

from infercore.models.blocks import BlockFormat
from infercore.models.config import Config
from infercore.models.hub import HubFiles
from infercore.models.spec import DecoderSpec


@dataclass(frozen=True)
class TensorPlace:
    """Where a tensor's bytes begin. Its last dimension runs along a row, and is a whole number of blocks."""

    file: str
    start: int
    format: BlockFormat
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) // self.format.size * self.format.block_bytes


@dataclass(frozen=True, kw_only=True)
class CheckpointContents:
    """What a format found in a checkpoint's headers. The core does all the reading of its tensors.

    Attributes:
        config: What `config.json` would hold. Its `model_type` chooses the family.
        tensors: By the format's own names. Their files are absolute paths, or with a `hub`, names in that repository.
        tokenizer: Builds a new one, or raises a ModelError. It is not called if the user has named another.
        tokenizer_config: What `tokenizer_config.json` would hold, with any `chat_template`.
        generation_config: The same for `generation_config.json`, with the end tokens as `eos_token_id`.
    """

    config: Mapping[str, Any]
    tensors: Mapping[str, TensorPlace]
    tokenizer: Callable[[], tokenizers.Tokenizer]
    tokenizer_config: Mapping[str, Any] = field(default_factory=dict)
    generation_config: Mapping[str, Any] = field(default_factory=dict)
    hub: HubFiles | None = None


@dataclass(frozen=True)
class CheckpointFormat:
    """A kind of checkpoint. A node needs the plugin too, but calls only `adapt`.

    Attributes:
        open: Takes what the user gave as the model. It returns None unless that names a checkpoint of this kind.
        adapt: Takes the family's spec, the config, and each tensor's shape. It returns the spec with this format's
            names, whose `Stored` entries undo its permutations. No matrix is `transposed`. Experts' are stacked.
        block_formats: Those that its tensors can have, beside F32, F16 and BF16.
        present: Takes the files of each repository in Hugging Face's cache. It returns the names, as `open` takes
            them, of this machine's checkpoints, for `infercore list` and `--on-demand`. None of them is a path.
    """

    name: str
    open: Callable[[str], CheckpointContents | None]
    adapt: Callable[[DecoderSpec, Config, Mapping[str, tuple[int, ...]]], DecoderSpec]
    block_formats: Sequence[BlockFormat] = ()
    present: Callable[[Mapping[str, Collection[str]]], Iterable[str]] = field(default=lambda _: (), kw_only=True)
