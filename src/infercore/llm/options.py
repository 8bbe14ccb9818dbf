"""The settings of one loaded model, and the checks that need no model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from infercore.contract import ConfigError
from infercore.engine import machine
from infercore.engine.sizes import parse_size
from infercore.models.pooler import MODES
from infercore.plugins import Registry
from infercore.plugins.configs import MAX_SEQUENCES, DeviceConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

MAX_REPLICAS, MAX_NODES, MAX_GROUP_SIZE = 256, 255, 64

_DAY_S = 86_400
_MOST_SHARES = 1000
_PREFIX_CACHE_SIZE = "10GiB"


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `LLM` and `AsyncLLM`. None is a choice left to infercore.

    Attributes:
        tokenizer: A Hugging Face id, a folder, or `bytes`, in place of the model's own.
        chat_template: A Jinja file, in place of the tokenizer's own.
        lora: The folder of a PEFT adapter, which is merged into the weights as they load.
        pooling: `mean`, `cls` or `last` makes it an embedding model, whatever its files say. `none` makes it generate.
        engine: The engine's name, or one for each stage of `split`. By default the best that is usable here.
        dtype: The type to compute in. Given alone, it also means no quantisation.
        quantize: `none`, `int8` or `int4`.
        kv_cache: `int8` halves the KV cache, on an engine that has it.
        memory: The most for weights and KV cache together: bytes, or text such as `4GiB`.
        max_context: The most tokens in a prompt and its answer together.
        max_sequences: How many answers each replica generates at once.
        max_queue: How many more may wait.
        engine_options: Settings that the engine's plugin defines.
        split: How many layers this machine has, and then each peer. With no nodes, the stages share this process.
        peers: The addresses of nodes, each `HOST:PORT`.
        discover: Find nodes on the local network.
        strategy: How to share the layers among the nodes, where there is no `split`. By default `latency`, but a
            launcher's nodes get equal shares.
        tensor_parallel: How many machines, this one first, share each layer of a stage. With no nodes, they are this
            machine's GPUs. A `split` then counts for each group. By default the strategy chooses, and 1 rules it out.
        tensor_split: The shares of a group's members, such as `[3, 1]`, in place of those by speed and memory.
        replicas: How many pipelines serve the model. The peers are dealt out to them in order.
        launcher: The name of a plugin's way to start nodes, in place of peers. The settings of a machine, from
            `engine` to `engine_options`, are then each node's, and this one runs no layers.
        launcher_options: Settings that the launcher's plugin defines.
        nodes: How many the launcher starts for each replica.
        recovery_timeout: The seconds that answers wait for a new pipeline, after a node is lost.
        speculate: Speculative decoding: draft tokens, and verify several in one step. In float32, it changes no answer.
        draft_model: A small model with the same tokens, to draft where prompt lookup cannot.
        prefix_cache_dir: A folder in which long prompts' caches outlast a restart. It then holds what they said.
        prefix_cache_size: The most that is kept there, written like `memory`. By default 10 GiB.
        random_weights: Make up the weights, to time a model of which only `config.json` is at hand.
        registry: The plugins to use. By default those that are installed.
    """

    tokenizer: str | os.PathLike[str] | None = None
    chat_template: str | os.PathLike[str] | None = None
    lora: str | os.PathLike[str] | None = None
    pooling: str | None = None
    engine: str | Sequence[str] | None = None
    device: str | None = None
    dtype: str | None = None
    quantize: str | None = None
    kv_cache: str | None = None
    threads: int | None = None
    memory: int | str | None = None
    max_context: int | None = None
    max_sequences: int = 32
    max_queue: int = 512
    engine_options: Mapping[str, str] = field(default_factory=dict)
    split: Sequence[int] | None = None
    peers: Sequence[str] = ()
    discover: bool = False
    strategy: str | None = None
    tensor_parallel: int | None = None
    tensor_split: Sequence[int] | None = None
    replicas: int = 1
    launcher: str | None = None
    launcher_options: Mapping[str, str] = field(default_factory=dict)
    nodes: int = 1
    recovery_timeout: float = 120
    speculate: bool = True
    draft_model: str | os.PathLike[str] | None = None
    prefix_cache_dir: str | os.PathLike[str] | None = None
    prefix_cache_size: int | str | None = None
    random_weights: bool = False
    registry: Registry | None = None

    def __post_init__(self) -> None:
        for name, low, high in (
            ("threads", 1, 1024),
            ("max_context", 2, 2**31),
            ("max_sequences", 1, MAX_SEQUENCES),
            ("max_queue", 0, 2**31),
            ("replicas", 1, MAX_REPLICAS),
            ("nodes", 1, MAX_NODES),
            ("tensor_parallel", 1, MAX_GROUP_SIZE),
        ):
            value = getattr(self, name)
            is_optional = name in ("threads", "max_context", "tensor_parallel")
            if not (value is None and is_optional) and (type(value) is not int or not low <= value <= high):
                raise ConfigError(f"{name} must be an integer from {low} to {high}, not {value!r}.")
        for name in ("tokenizer", "chat_template", "lora", "draft_model", "prefix_cache_dir"):
            if not isinstance(value := getattr(self, name), str | os.PathLike | None):
                raise ConfigError(f"{name} must be a name or a path, not {value!r:.60}.")
        if self.pooling not in (None, *MODES, "none"):
            raise ConfigError(f"pooling must be {', '.join(MODES)} or none, not {self.pooling!r:.40}.")
        if not isinstance(self.device, str | None):
            raise ConfigError(f"device must be a name such as 'cpu', not {self.device!r}.")
        for name in ("memory", "prefix_cache_size"):
            if not isinstance(value := getattr(self, name), str | None) and (type(value) is not int or value < 0):
                raise ConfigError(f"{name} must be a number of bytes or text such as '4GiB', not {value!r}.")
        for name in ("random_weights", "discover", "speculate"):
            if not isinstance(value := getattr(self, name), bool):
                raise ConfigError(f"{name} must be True or False, not {value!r}.")
        if self.draft_model is not None and not self.speculate:
            raise ConfigError("A draft model is for speculative decoding, which is turned off.")
        split = () if self.split is None else self.split
        if not isinstance(split, Sequence) or any(type(count) is not int or count < 0 for count in split):
            raise ConfigError(f"split must be a list of layer counts, not {self.split!r}.")
        if isinstance(self.peers, str) or not all(isinstance(peer, str) for peer in self.peers):
            raise ConfigError(f"peers must be a list of addresses such as 'HOST:PORT', not {self.peers!r}.")
        if type(self.recovery_timeout) not in (int, float) or not 0 < self.recovery_timeout <= _DAY_S:
            raise ConfigError(f"recovery_timeout must be above 0 and at most {_DAY_S}, not {self.recovery_timeout!r}.")
        if self.has_nodes and (self.random_weights or not isinstance(self.engine, str | None)):
            raise ConfigError("With nodes, a model has real weights, and this machine has one engine.")
        self._check_tensor_split()
        self._check_fleet()
        self._check_prefix_cache()

    def _check_tensor_split(self) -> None:
        if (shares := self.tensor_split) is None:
            return
        if not isinstance(shares, Sequence) or not all(
            type(each) is int and 0 < each <= _MOST_SHARES for each in shares
        ):
            raise ConfigError(f"tensor_split must be a list of numbers from 1 to {_MOST_SHARES}, not {shares!r:.60}.")
        if not 1 < len(shares) == self.tensor_parallel:
            raise ConfigError("--tensor-split has one share for each member. Give --tensor-parallel their number.")

    def _check_prefix_cache(self) -> None:
        if self.prefix_cache_dir is None:
            if self.prefix_cache_size is not None:
                raise ConfigError(
                    "--prefix-cache-size is for a cache on disk. Name its folder with --prefix-cache-dir."
                )
        elif not self.prefix_cache_dir or not self.prefix_cache_bytes:
            raise ConfigError("The prefix cache needs a folder and a size above 0. Or leave out --prefix-cache-dir.")
        elif self.has_nodes:
            raise ConfigError(
                "--prefix-cache-dir does not work in a cluster. Leave it out, or --peer, --discover, --launcher and "
                "--tensor-parallel."
            )
        elif self.random_weights:
            raise ConfigError("--prefix-cache-dir needs real weights, since its files are keyed by them.")

    def _check_fleet(self) -> None:
        if not isinstance(self.launcher, str | None) or not isinstance(self.launcher_options, Mapping):
            raise ConfigError("launcher must be a name, and launcher_options a dict.")
        if self.launcher is None and (self.nodes > 1 or self.launcher_options):
            raise ConfigError("--nodes and --launcher-option are for a launcher. Name one with --launcher.")
        if self.launcher is not None and (self.peers or self.discover):
            raise ConfigError("A launcher starts its own nodes, so it cannot go with --peer or --discover.")
        if self.replicas > 1 and (self.discover or not self.has_other_machines):
            raise ConfigError("Replicas need their nodes from --peer or --launcher, and cannot use --discover.")
        if self.split and self.split[0] and (self.replicas > 1 or self.launcher is not None):
            raise ConfigError("With replicas or a launcher, the split's first count, this machine's, must be 0.")
        if self.split and self.launcher is not None and len(self.split) != 1 + self.launched_stages:
            raise ConfigError(f"For {self.nodes} nodes, the split needs a 0 and then {self.launched_stages} counts.")

    def for_another_model(self) -> "Options":
        """Return those of a further model that runs whole on this machine, without what belongs to the first."""
        own = ("tokenizer", "chat_template", "lora", "pooling", "draft_model", "prefix_cache_dir", "prefix_cache_size")
        unset: dict[str, Any] = dict.fromkeys(
            (*own, "split", "strategy", "launcher", "tensor_parallel", "tensor_split")
        )
        unset |= {"peers": (), "discover": False, "launcher_options": {}, "replicas": 1, "nodes": 1}
        if self.launcher is not None:  # those settings are the nodes'
            unset |= dict.fromkeys(("engine", "device", "threads", "memory")) | {"engine_options": {}}
        elif not isinstance(self.engine, str | None):
            unset["engine"] = next(iter(self.engine), None)
        return replace(self, **unset)

    @property
    def has_other_machines(self) -> bool:
        return bool(self.peers or self.discover or self.launcher is not None)

    @property
    def has_nodes(self) -> bool:
        """A group of this machine's own devices has a node for each but the first."""
        return self.has_other_machines or self.group_size > 1

    @property
    def group_size(self) -> int:
        return self.tensor_parallel or 1

    @property
    def launched_stages(self) -> int:
        """How many groups, or single nodes, a launcher's nodes make in each replica."""
        return -(-self.nodes // self.group_size)

    @property
    def prefix_cache_bytes(self) -> int:
        size = _PREFIX_CACHE_SIZE if self.prefix_cache_size is None else self.prefix_cache_size
        return parse_size(size) if isinstance(size, str) else size

    @cached_property
    def device_config(self) -> DeviceConfig:
        return DeviceConfig(
            device=self.device,
            threads=self.threads or machine.default_threads(),
            memory=parse_size(self.memory) if isinstance(self.memory, str) else self.memory,
            engine_options=self.engine_options,
        )

    @property
    def lending(self) -> DeviceConfig:
        """An alias of `device_config`."""
        return self.device_config
