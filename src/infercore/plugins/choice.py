"""Engine selection: by the user's settings, and by the features that the model needs."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from infercore.contract import ConfigError, EngineError, ModelError
from infercore.models.model import Model
from infercore.plugins.hooks import EngineSpec
from infercore.plugins.registry import EXTRAS, Registry, describe, install_hint, usable_devices

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class EngineRequirements:
    """What the user asked of an engine. None is no requirement, and `options` has the names of the engine options."""

    device: str | None = None
    dtype: str | None = None
    quantize: str | None = None
    kv_cache: str | None = None
    options: Collection[str] = ()
    tensor_parallel: bool = False

    def unmet_by(self, engine: EngineSpec) -> str | None:
        """Say what the engine lacks, if anything. It raises an EngineError if the engine cannot run here at all."""
        for name, allowed in (("dtype", engine.dtypes), ("quantize", engine.quantizations)):
            if (value := getattr(self, name)) not in (None, *allowed):
                return f"The {engine.name} engine has no {name} {value!r}. It has: {', '.join(allowed)}."
        if self.kv_cache not in (None, *engine.kv_caches):
            advice = f"It has: {', '.join(engine.kv_caches)}." if engine.kv_caches else "Leave out --kv-cache."
            return f"The {engine.name} engine has no KV cache in {self.kv_cache!r}. {advice}"
        if self.tensor_parallel and not engine.tensor_parallel:
            return f"The {engine.name} engine has no tensor parallelism. Leave out --tensor-parallel, or --engine."
        devices = usable_devices(engine)
        if self.device is not None and self.device.partition(":")[0] not in devices:
            return f"The {engine.name} engine has no device {self.device!r} here. It has: {', '.join(devices)}."
        return None


@dataclass(frozen=True)
class EngineSelector:
    """Picks the engines that the user named, or else the best one. It refuses a setting that they would ignore."""

    registry: Registry
    names: Sequence[str]
    requirements: EngineRequirements

    def likely(self, model_id: str | None) -> list[EngineSpec]:
        """Return the choice for a model that needs no features, and so find mistakes before anything is downloaded.

        None is any checkpoint. An engine option passes if any engine that may yet be chosen has it.
        """
        engines = self._named() or [best_engine(self.registry, model_id, self.requirements)]
        others = [] if self.names else [each for each in self.registry.engines.values() if each.priority is not None]
        self._check(engines, others)
        return engines

    def choose(self, model: Model) -> list[EngineSpec]:
        """Return engines that have all of the model's features."""
        engines = self._named() or [best_engine(self.registry, model.id, self.requirements, model.features)]
        for engine in engines:
            if missing := _missing(engine, model.features):
                raise ModelError(
                    f"{model.id} needs {', '.join(missing)}, which the {engine.name} engine lacks. "
                    + self._advice(model.features)
                )
        self._check(engines)
        return engines

    def _named(self) -> list[EngineSpec]:
        return [self.registry.engine(name) for name in self.names]

    def _check(self, engines: Sequence[EngineSpec], others: Sequence[EngineSpec] = ()) -> None:
        known = sorted({option for engine in engines for option in engine.options})
        for option in self.requirements.options:
            if option not in known and not any(option in other.options for other in others):
                raise ConfigError(
                    f"There is no engine option {option!r}. This engine has: {', '.join(known) or 'none'}."
                )
        for engine in engines:
            if lack := self.requirements.unmet_by(engine):
                raise ConfigError(lack)

    def _advice(self, features: frozenset[str]) -> str:
        capable = [each for each in self.registry.engines.values() if features <= {*(each.features or ())}]
        if not capable:
            return "No installed engine has all that it needs."
        advice = [f"These installed engines have all that it needs: {', '.join(each.name for each in capable)}."]
        for engine in capable:
            try:
                usable_devices(engine)
            except EngineError as error:
                advice.append(str(error))
        return " ".join(advice)


def best_engine(
    registry: Registry, model: str | None, requirements: EngineRequirements, features: frozenset[str] = frozenset()
) -> EngineSpec:
    """Return the best usable engine: by having the `features`, then by meeting the `requirements`, then by priority."""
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
            if not _missing(engine, features) and requirements.unmet_by(engine) is None:
                return engine
            usable.append(engine)
    if usable:
        return min(usable, key=lambda engine: bool(_missing(engine, features)))
    reasons += [f"To use {name}, pass --engine {name}." for name, engine in engines.items() if engine.priority is None]
    raise EngineError(
        " ".join(["No installed engine can be chosen for this model.", *reasons, install_hint(EXTRAS[0])])
    )


def _missing(engine: EngineSpec, features: frozenset[str]) -> list[str]:
    """One that does not read the spec can run any layers, but gives only logits."""
    return sorted(features & {"pooling"} if engine.features is None else features - {*engine.features})


def _priority(engine: EngineSpec, device: str | None) -> int:
    if not callable(engine.priority):
        return engine.priority or 0
    try:
        return engine.priority(device)
    except Exception as error:
        logger.warning("The %s engine could not rank itself: %s", engine.name, describe(error))
        return 0
