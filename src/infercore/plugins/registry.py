"""Finds plugins and holds what they register."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any, TypeVar

import pluggy

from infercore.contract import ConfigError, EngineError, InfercoreError
from infercore.models import Checkpoint, CheckpointFormat, Family
from infercore.models.source import Source
from infercore.partitioning import Strategy
from infercore.plugins import hooks
from infercore.plugins.hooks import API_VERSION, PROJECT, Command, Dialect, EngineSpec, Launcher
from infercore.plugins.tool_format import ToolFormat
from infercore.sampling import LogitProcessor

logger = logging.getLogger(__name__)

_Item = TypeVar("_Item")

EXTRAS = ("onnx", "native", "torch", "mlx", "triton", "dummy")
"""The engines that an extra of this distribution installs."""
LAUNCHER_EXTRAS = ("ray",)

_BUILT_IN = "infercore.builtin"  # found by name, as any plugin is, since it draws on the layers above this one


class Registry:
    """All that some plugins offer through the hooks. It begins with the core's own plugin.

    Attributes:
        failures: Why each plugin that could not be loaded failed, by its name.
        origins: The plugin that each engine came from, by the engine's name.
    """

    def __init__(self) -> None:
        self.engines: dict[str, EngineSpec] = {}
        self.families: list[Family] = []
        self.checkpoint_formats: dict[str, CheckpointFormat] = {}
        self.strategies: dict[str, Strategy] = {}
        self.logit_processors: dict[str, LogitProcessor] = {}
        self.tool_formats: dict[str, ToolFormat] = {}
        self.dialects: dict[str, Dialect] = {}
        self.launchers: dict[str, Launcher] = {}
        self.commands: dict[str, Command] = {}
        self.failures: dict[str, str] = {}
        self.origins: dict[str, object] = {}
        self.register(import_module(_BUILT_IN))

    @classmethod
    def installed(cls) -> "Registry":
        """Load every plugin in the `infercore` entry-point group. One that fails does not stop the rest."""
        registry = cls()
        for entry in sorted(entry_points(group=PROJECT), key=lambda entry: entry.name):
            try:
                registry.register(entry.load())
            except (Exception, SystemExit) as error:
                registry.failures[entry.name] = describe(error)
                logger.warning("The plugin %s failed to load: %s", entry.name, registry.failures[entry.name])
        return registry

    def register(self, plugin: object) -> None:
        """Add all that a module or object with hook implementations offers, or, on an error, nothing."""
        version = getattr(plugin, "INFERCORE_API_VERSION", API_VERSION)
        if version not in range(1, API_VERSION + 1):
            raise EngineError(
                f"It needs plugin API {version!r}, and this infercore has {API_VERSION}. Upgrade infercore."
            )
        # With a manager to itself, whatever a hook raises can only be this plugin's fault.
        manager = pluggy.PluginManager(PROJECT)
        manager.add_hookspecs(hooks)
        manager.register(plugin)
        manager.check_pending()
        hook = manager.hook
        engines, families = (
            collect(hook.infercore_engines(), EngineSpec),
            collect(hook.infercore_model_families(), Family),
        )
        formats = collect(hook.infercore_tool_formats(), ToolFormat)
        named: dict[str, tuple[dict[str, Any], list[Any]]] = {
            "engine": (self.engines, engines),
            "checkpoint format": (
                self.checkpoint_formats,
                collect(hook.infercore_checkpoint_formats(), CheckpointFormat),
            ),
            "strategy": (self.strategies, collect(hook.infercore_partitioning_strategies(), Strategy)),
            "command": (self.commands, collect(hook.infercore_commands(), Command)),
            "logit processor": (self.logit_processors, collect(hook.infercore_logit_processors(), LogitProcessor)),
            "launcher": (self.launchers, collect(hook.infercore_launchers(), Launcher)),
            "tool format": (self.tool_formats, formats),
            "dialect": (self.dialects, collect(hook.infercore_dialects(), Dialect)),
        }
        for kind, (known, offered) in named.items():
            if taken := [each.name for each in offered if each.name in known]:
                raise EngineError(f"Another plugin already has the {kind} {taken[0]!r}.")
        for known, offered in named.values():
            known.update((each.name, each) for each in offered)
        self.tool_formats = {each.name: each for each in formats} | self.tool_formats  # the newest are tried first
        self.origins.update((engine.name, plugin) for engine in engines)
        self.families += families

    def checkpoint(
        self, model: str | Source, *, random_weights: bool = False, dry_run: bool = False, **options: Any
    ) -> Checkpoint:
        """Open a `Checkpoint` with these families and formats."""
        formats = self.checkpoint_formats.values()
        return Checkpoint(
            model, self.families, random_weights=random_weights, dry_run=dry_run, formats=formats, **options
        )

    def engine(self, name: str) -> EngineSpec:
        """Return the engine with this name, or raise an error that says how to get it."""
        return self._named(name, self.engines, "an engine", EXTRAS)

    def launcher(self, name: str) -> Launcher:
        """The same for a launcher."""
        return self._named(name, self.launchers, "a launcher", LAUNCHER_EXTRAS)

    def strategy(self, name: str | None) -> Strategy:
        """None is the default one."""
        name = "latency" if name is None else name
        if name not in self.strategies:
            raise ConfigError(f"There is no strategy {name!r}. There are: {', '.join(self.strategies)}.")
        return self.strategies[name]

    def _named(self, name: str, items: dict[str, _Item], one: str, extras: tuple[str, ...]) -> _Item:
        kind = one.split()[-1]
        if name in items:
            return items[name]
        if name in self.failures:
            raise EngineError(f"The plugin {name} failed to load: {self.failures[name]}")
        if name in extras:
            raise EngineError(f"The {name} {kind} is not installed. {install_hint(name)}")
        raise EngineError(f"No installed plugin has {one} {name!r}. Installed {kind}s: {', '.join(items) or 'none'}.")


def usable_devices(engine: EngineSpec) -> list[str]:
    """Return the engine's devices on this machine, or raise an EngineError that says why it has none."""
    try:
        return list(engine.devices())
    except Exception as error:
        raise EngineError(f"The {engine.name} engine cannot run here: {describe(error)}") from error


@contextmanager
def blamed_on(spec: EngineSpec) -> Iterator[None]:
    """Turn whatever a plugin raises while it gets ready into an error for the user."""
    try:
        yield
    except InfercoreError:
        raise
    except MemoryError as error:
        raise ConfigError("The memory ran out while loading. Choose a lower precision or a smaller model.") from error
    except Exception as error:
        raise EngineError(f"The {spec.name} engine failed to load: {type(error).__name__}: {error}") from error


def install_hint(extra: str) -> str:
    # By path: a name on an index might belong to someone else.
    return f'In infercore\'s source folder, run: pip install ".[{extra}]"'


def collect(results: list[Any], kind: type[_Item]) -> list[_Item]:
    """Join the lists that plugins returned, and refuse an item that is not a `kind`."""
    items = [item for result in results for item in result]
    if wrong := [item for item in items if not isinstance(item, kind)]:
        raise EngineError(f"A hook returned {wrong[0]!r}, which is no {kind.__name__}.")
    return items


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, EngineError) else f"{type(error).__name__}: {error}"
