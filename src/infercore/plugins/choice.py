"""Chooses engines, and refuses a setting that one would ignore."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from infercore.contract import ConfigError, EngineError
from infercore.plugins.hooks import EngineSpec
from infercore.plugins.registry import EXTRAS, Registry, describe, install_hint, usable_devices

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class EngineRequirements:
    """What the user asked of an engine. None is no wish, and `options` has the names of the engine options."""

    device: str | None = None
    dtype: str | None = None
    quantize: str | None = None
    options: Collection[str] = ()

    def unmet_by(self, engine: EngineSpec) -> str | None:
        """Say what the engine lacks, if anything. It raises an EngineError if the engine cannot run here at all."""
        for name, allowed in (("dtype", engine.dtypes), ("quantize", engine.quantizations)):
            if (value := getattr(self, name)) not in (None, *allowed):
                return f"The {engine.name} engine has no {name} {value!r}. It has: {', '.join(allowed)}."
        devices = usable_devices(engine)
        if self.device is not None and self.device.partition(":")[0] not in devices:
            return f"The {engine.name} engine has no device {self.device!r} here. It has: {', '.join(devices)}."
        return None


def choose_engines(
    registry: Registry, names: Sequence[str], model: str | None, requirements: EngineRequirements
) -> list[EngineSpec]:
    """Return the named engines, or else the best one for `model`. None is any checkpoint."""
    engines = [registry.engine(name) for name in names] or [best_engine(registry, model, requirements)]
    known = sorted({option for engine in engines for option in engine.options})
    if unknown := [option for option in requirements.options if option not in known]:
        raise ConfigError(f"There is no engine option {unknown[0]!r}. This engine has: {', '.join(known) or 'none'}.")
    for engine in engines:
        if lack := requirements.unmet_by(engine):
            raise ConfigError(lack)
    return engines


def best_engine(registry: Registry, model: str | None, requirements: EngineRequirements) -> EngineSpec:
    """Return the usable engine of the highest priority. One that meets the wishes comes before any that does not."""
    engines = registry.engines
    for name, engine in engines.items():
        if model in engine.models and engine.priority is None:
            raise EngineError(f"The model {model} belongs to the {name} engine. Pass --engine {name}.")
    ranked = [engine for engine in engines.values() if engine.priority is not None]
    ranked.sort(key=lambda engine: (model not in engine.models, -_priority(engine, requirements.device)))
    reasons, usable = [], []
    for engine in ranked:
        if engine.reads_checkpoints or model in engine.models:
            try:
                usable_devices(engine)
            except EngineError as error:
                reasons.append(str(error))
                continue
            if requirements.unmet_by(engine) is None:
                return engine
            usable.append(engine)
    if usable:
        return usable[0]
    reasons += [f"To use {name}, pass --engine {name}." for name, engine in engines.items() if engine.priority is None]
    raise EngineError(
        " ".join(["No installed engine can be chosen for this model.", *reasons, install_hint(EXTRAS[0])])
    )


def _priority(engine: EngineSpec, device: str | None) -> int:
    if not callable(engine.priority):
        return engine.priority or 0
    try:
        return engine.priority(device)
    except Exception as error:
        logger.warning("The %s engine could not rank itself: %s", engine.name, describe(error))
        return 0
