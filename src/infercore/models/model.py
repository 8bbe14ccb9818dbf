"""One interface to a model, whether it is a checkpoint or only its engine knows its insides."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from infercore.contract import ConfigError, InferenceEngine, ModelInfo, Shard, Tokenizer
from infercore.models.checkpoint import Checkpoint, for_context, own_tokenizer
from infercore.models.pooler import Pooler, Task
from infercore.models.slices import max_group_size
from infercore.models.spec import DecoderSpec
from infercore.models.vocabulary import read_tokenizer
from infercore.tokenization.engine import EngineTokenizer
from infercore.tokenization.template import ChatTemplate
from infercore.tokenization.traits import chat_traits


class Model(ABC):
    """What the core knows of a model before any weights are read. What reads files blocks.

    Attributes:
        description: What plugins and programs see of it.
        checkpoint: None if the core has no weights to give an engine or a node.
        hidden_size: The width of what passes between stages, if that is known.
        features: What an engine must have declared to run it.
        joined_layers: Those at which no stage may begin.
        max_group_size: How many members can share each layer.
        pooler: None if it generates.
    """

    description: Checkpoint | ModelInfo
    checkpoint: Checkpoint | None = None
    hidden_size: int | None = None
    features: frozenset[str] = frozenset()
    joined_layers: frozenset[int] = frozenset()
    max_group_size: int
    pooler: Pooler | None = None
    has_logits = True

    def __init__(self, model_id: str, shape: DecoderSpec | ModelInfo) -> None:
        self.id = model_id
        self.n_layers, self.context_length, self.vocab_size = shape.n_layers, shape.context_length, shape.vocab_size

    @property
    def task(self) -> Task:
        return "generate" if self.pooler is None else self.pooler.task

    def for_context(self, length: int) -> "Model":
        """Return the model for sequences of up to `length`, which may have a longer context than this one."""
        return self

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Equal on two machines that have the same model."""

    @property
    @abstractmethod
    def decode_cost(self) -> int:
        """A measure of one decode step's work, to compare with that of another model of the same kind."""

    @property
    @abstractmethod
    def generation_config(self) -> Mapping[str, Any]:
        """The sampling settings that the model's authors suggest."""

    @property
    @abstractmethod
    def tokenizer(self) -> Tokenizer | None:
        """The model's own tokenizer, or None if only a loaded engine has it."""

    @abstractmethod
    def end_ids(self) -> Collection[int]:
        """Return the end-of-sequence ids that it lists outside its tokenizer, for another tokenizer."""

    @abstractmethod
    def read_tokenizer(self, template: str | None) -> Tokenizer:
        """Return its own tokenizer, with any `template` in place of its chat template."""

    @abstractmethod
    def engine_tokenizer(self, engine: InferenceEngine, shard: Shard) -> Tokenizer:
        """Return the engine's `encode` and `decode` as a tokenizer, with this model's end tokens and chat template."""


class CheckpointModel(Model):
    """A model whose config, tokenizer and weights the core reads."""

    checkpoint: Checkpoint

    def __init__(self, model_id: str, checkpoint: Checkpoint) -> None:
        super().__init__(model_id, checkpoint.spec)
        self.description = self.checkpoint = checkpoint
        self.hidden_size, self.features = checkpoint.spec.hidden_size, checkpoint.spec.features
        self.joined_layers, self.pooler = checkpoint.spec.joined_layers, checkpoint.pooler
        self.max_group_size = max_group_size(checkpoint.spec)

    def for_context(self, length: int) -> "CheckpointModel":
        longer = for_context(self.checkpoint, length)
        return self if longer is self.checkpoint else CheckpointModel(self.id, longer)

    @cached_property
    def fingerprint(self) -> str:
        return self.checkpoint.fingerprint

    @property
    def decode_cost(self) -> int:
        spec = self.checkpoint.spec
        return sum(each.parameters - each.idle_parameters for each in spec.layers) + spec.vocab_size * spec.hidden_size

    @property
    def generation_config(self) -> Mapping[str, Any]:
        return self.checkpoint.generation_config

    @property
    def tokenizer(self) -> Tokenizer:
        return self.checkpoint.tokenizer

    def end_ids(self) -> Collection[int]:
        return self.checkpoint.end_ids

    def read_tokenizer(self, template: str | None) -> Tokenizer:
        return own_tokenizer(self.checkpoint, template)

    def engine_tokenizer(self, engine: InferenceEngine, shard: Shard) -> Tokenizer:
        own = self.tokenizer
        return EngineTokenizer(
            engine=engine,
            shard=shard,
            vocab_size=own.vocab_size,
            eos_token_ids=own.eos_token_ids,
            template=own.render_chat,
            bos_token_id=own.bos_token_id,
            chat_traits=chat_traits(own),
        )


class EngineModel(Model):
    """A model that its engine describes: one that is built in, or a `file` that it runs whole."""

    description: ModelInfo

    def __init__(self, model_id: str, info: ModelInfo, file: Path | None = None) -> None:
        super().__init__(model_id, info)
        self.description, self.has_logits, self._file = info, info.has_logits, file
        self.max_group_size = info.max_group_size

    @property
    def fingerprint(self) -> str:
        return f"{self.id}-{self.n_layers}-{self.vocab_size}"

    @property
    def decode_cost(self) -> int:
        return self.n_layers

    @property
    def generation_config(self) -> Mapping[str, Any]:
        return {}

    @property
    def tokenizer(self) -> None:
        return None

    def end_ids(self) -> Collection[int]:
        if self._file is None:
            raise ConfigError("This model is built into its engine, with its tokenizer and its chat template.")
        return self.description.eos_token_ids

    def read_tokenizer(self, template: str | None) -> Tokenizer:
        end_ids = self.end_ids()
        assert self._file is not None
        return read_tokenizer(self._file.parent, end_ids, self.vocab_size, template)

    def engine_tokenizer(self, engine: InferenceEngine, shard: Shard) -> Tokenizer:
        return EngineTokenizer(
            engine=engine,
            shard=shard,
            vocab_size=self.vocab_size,
            eos_token_ids=frozenset(self.description.eos_token_ids),
            template=ChatTemplate(self.description.chat_template).render,
        )
