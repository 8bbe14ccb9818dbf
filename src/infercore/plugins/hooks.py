"""The hooks. They only register things: behaviour lives in ordinary classes."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pluggy

from infercore.contract import InferenceEngine, ModelInfo
from infercore.engine import EngineConfig
from infercore.models import CheckpointFormat, Family
from infercore.partitioning import Strategy
from infercore.plugins.tool_format import ToolFormat
from infercore.sampling import LogitProcessor

if TYPE_CHECKING:
    from infercore.server import Operation

PROJECT = "infercore"
API_VERSION = 1
"""The plugin API that this core speaks. A plugin may state the one it needs as `INFERCORE_API_VERSION`."""

hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)


@dataclass(frozen=True)
class EngineSpec:
    """One engine, described without importing its framework.

    Attributes:
        name: What users pass as `--engine`.
        create: Makes the engine of one stage. The weights are for `load` to read.
        devices: Lists the devices usable here. If there are none, it raises an error that says why.
        priority: With no `--engine`, the highest usable one is chosen. None is never chosen that way.
            A function is called only for that choice, with any `--device`.
        dtypes: The `--dtype` values that it honours. The core refuses any other.
        quantizations: The same for `--quantize`.
        kv_caches: The same for `--kv-cache`.
        options: The same for the names in `--engine-option`.
        features: The `DecoderSpec.features` that its decoder has. None is for an engine that does not read the spec.
        files: For each suffix of a file that it runs as a whole model, what describes one, given any `--max-context`.
        models: Models that it runs without a checkpoint, by id. The first is its default model.
        reads_checkpoints: False if it runs nothing but `models`.
        reads_weights: False if the weights are elsewhere, as on a server, so that a node fetches none for it.
        tensor_parallel: Where the members of an `EngineConfig.group` may be: on any `machines`, or on the `devices` of
            one machine, which the core then starts a node for. None is for an engine that cannot be a member.
    """

    name: str
    create: Callable[[EngineConfig], InferenceEngine]
    summary: str = field(default="", kw_only=True)
    devices: Callable[[], Sequence[str]] = field(default=lambda: ("cpu",), kw_only=True)
    priority: int | Callable[[str | None], int] | None = field(default=0, kw_only=True)
    dtypes: Sequence[str] = field(default=("float32",), kw_only=True)
    quantizations: Sequence[str] = field(default=("none",), kw_only=True)
    kv_caches: Sequence[str] = field(default=(), kw_only=True)
    options: Sequence[str] = field(default=(), kw_only=True)
    features: Sequence[str] | None = field(default=(), kw_only=True)
    files: Mapping[str, Callable[[Path, int | None], ModelInfo]] = field(default_factory=dict, kw_only=True)
    models: Mapping[str, ModelInfo] = field(default_factory=dict, kw_only=True)
    reads_checkpoints: bool = field(default=True, kw_only=True)
    reads_weights: bool = field(default=True, kw_only=True)
    tensor_parallel: Literal["machines", "devices"] | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Command:
    """`infercore NAME ...` calls `run` with the arguments after the name. An InfercoreError shows as one line."""

    name: str
    run: Callable[[list[str]], None]
    summary: str = field(default="", kw_only=True)


@dataclass(frozen=True, kw_only=True)
class Launch:
    """What a launcher is asked for: `nodes` nodes for each of `replicas` replicas.

    Attributes:
        options: From `--launcher-option`.
        settings: The keyword arguments for each node's `infercore.llm.lend`, other than `listen` and `name`. They are
            plain data, and one that the user did not set may be missing.
            `token` is a secret made for this run, so keep it out of logs and command lines.
        report: Takes a replica's index, a node's index within it, and the `HOST:PORT` at which that node now listens.
            Call it on the event loop, whenever a node has started.
    """

    replicas: int
    nodes: int
    options: Mapping[str, str]
    settings: Mapping[str, Any] = field(repr=False)
    report: Callable[[int, int, str], None]


@dataclass(frozen=True)
class Launcher:
    """Starts nodes on other machines.

    Attributes:
        name: What users pass as `--launcher`.
        run: Starts the nodes, starts them again when they die, and ends them when it is cancelled. If it raises before
            every node has been reported, the model does not start. The nodes should also end if this process is killed.
        options: The names in `--launcher-option` that it honours. The core refuses any other.
    """

    name: str
    run: Callable[[Launch], Awaitable[None]]
    summary: str = field(default="", kw_only=True)
    options: Sequence[str] = field(default=(), kw_only=True)


@dataclass(frozen=True)
class Dialect:
    """An HTTP API for `infercore serve`, described without importing the server.

    Attributes:
        load: Returns its routes. Only a server calls it, so it is the place to import `infercore.server`.
    """

    name: str
    load: Callable[[], Iterable["Operation"]]


@_hookspec
def infercore_engines() -> Iterable[EngineSpec]:
    """Return this plugin's engines."""
    return ()


@_hookspec
def infercore_model_families() -> Iterable[Family]:
    """Return this plugin's model families. Every engine that reads `DecoderSpec` gains them."""
    return ()


@_hookspec
def infercore_checkpoint_formats() -> Iterable[CheckpointFormat]:
    """Return this plugin's checkpoint formats. Every engine that reads checkpoints gains them."""
    return ()


@_hookspec
def infercore_partitioning_strategies() -> Iterable[Strategy]:
    """Return this plugin's ways to share a model's layers among machines."""
    return ()


@_hookspec
def infercore_logit_processors() -> Iterable[LogitProcessor]:
    """Return this plugin's logit processors. The head node needs the plugin, and so does the node of the last stage."""
    return ()


@_hookspec
def infercore_tool_formats() -> Iterable[ToolFormat]:
    """Return this plugin's tool-call formats. They are tried, in order, before those of plugins registered earlier."""
    return ()


@_hookspec
def infercore_dialects() -> Iterable[Dialect]:
    """Return this plugin's HTTP dialects."""
    return ()


@_hookspec
def infercore_launchers() -> Iterable[Launcher]:
    """Return this plugin's ways to start nodes."""
    return ()


@_hookspec
def infercore_commands() -> Iterable[Command]:
    """Return this plugin's commands. One with the name of a built-in command is never run."""
    return ()
