"""Finds plugins and holds what they register."""

import logging
from importlib.metadata import entry_points
from typing import Any, TypeVar

import pluggy

from infercore.contract import EngineError
from infercore.models import Family
from infercore.models.families import BUILT_IN
from infercore.plugins import hooks
from infercore.plugins.hooks import API_VERSION, PROJECT, EngineSpec

logger = logging.getLogger(__name__)

_Item = TypeVar("_Item")

EXTRAS = ("onnx", "torch", "dummy")
"""The engines that an extra of this distribution installs."""


class Registry:
    """The engines and model families of some plugins.

    Attributes:
        failures: Why each plugin that could not be loaded failed, by its name.
    """

    def __init__(self) -> None:
        self.engines: dict[str, EngineSpec] = {}
        self.families: list[Family] = list(BUILT_IN)
        self.failures: dict[str, str] = {}

    @classmethod
    def installed(cls) -> "Registry":
        """Load every plugin in the `infercore` entry-point group. One that fails does not stop the rest."""
        registry = cls()
        for entry in sorted(entry_points(group=PROJECT), key=lambda entry: entry.name):
            try:
                registry.register(entry.load())
            except (Exception, SystemExit) as error:
                registry.failures[entry.name] = _describe(error)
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
        engines = _collect(manager.hook.infercore_engines(), EngineSpec)
        families = _collect(manager.hook.infercore_model_families(), Family)
        if taken := [engine.name for engine in engines if engine.name in self.engines]:
            raise EngineError(f"Another plugin already has the engine {taken[0]!r}.")
        self.engines.update((engine.name, engine) for engine in engines)
        self.families += families

    def engine(self, name: str) -> EngineSpec:
        """Return the engine with this name, or raise an error that says how to get it."""
        if name in self.engines:
            return self.engines[name]
        if name in self.failures:
            raise EngineError(f"The plugin {name} failed to load: {self.failures[name]}")
        if name in EXTRAS:
            raise EngineError(f"The {name} engine is not installed. {install_hint(name)}")
        installed = ", ".join(self.engines) or "none"
        raise EngineError(f"No installed plugin has an engine {name!r}. Installed engines: {installed}.")

    def best_engine(
        self, model: str | None, *, device: str | None = None, dtype: str | None = None, quantize: str | None = None
    ) -> EngineSpec:
        """Return the usable engine of the highest priority that can run `model`. None is the default model.

        One that has the device and the precision comes before any that does not.
        """
        for name, engine in self.engines.items():
            if model in engine.models and engine.priority is None:
                raise EngineError(f"The model {model} belongs to the {name} engine. Pass --engine {name}.")
        ranked = [engine for engine in self.engines.values() if engine.priority is not None]
        ranked.sort(key=lambda engine: (model not in engine.models, -_priority(engine, device)))
        reasons, lacking = [], []
        for engine in ranked:
            if engine.reads_checkpoints or model in engine.models:
                try:
                    devices = usable_devices(engine)
                except EngineError as error:
                    reasons.append(str(error))
                    continue
                has_device = device is None or device.partition(":")[0] in devices
                if has_device and dtype in (None, *engine.dtypes) and quantize in (None, *engine.quantizations):
                    return engine
                lacking.append(engine)
        if lacking:  # the caller's checks then name what it lacks
            return lacking[0]
        reasons += [f"To use {name}, pass --engine {name}." for name, e in self.engines.items() if e.priority is None]
        raise EngineError(
            " ".join(["No installed engine can be chosen for this model.", *reasons, install_hint(EXTRAS[0])])
        )


def usable_devices(engine: EngineSpec) -> list[str]:
    """Return the engine's devices on this machine, or raise an EngineError that says why it has none."""
    try:
        return list(engine.devices())
    except Exception as error:
        raise EngineError(f"The {engine.name} engine cannot run here: {_describe(error)}") from error


def install_hint(extra: str) -> str:
    # By path: a name on an index might belong to someone else.
    return f'In infercore\'s source folder, run: pip install ".[{extra}]"'


def _priority(engine: EngineSpec, device: str | None) -> int:
    if not callable(engine.priority):
        return engine.priority or 0
    try:
        return engine.priority(device)
    except Exception as error:
        logger.warning("The %s engine could not rank itself: %s", engine.name, _describe(error))
        return 0


def _collect(results: list[Any], kind: type[_Item]) -> list[_Item]:
    items = [item for result in results for item in result]
    if wrong := [item for item in items if not isinstance(item, kind)]:
        raise EngineError(f"A hook returned {wrong[0]!r}, which is no {kind.__name__}.")
    return items


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, EngineError) else f"{type(error).__name__}: {error}"
