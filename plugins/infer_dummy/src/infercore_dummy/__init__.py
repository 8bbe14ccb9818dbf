"""Deterministic models for testing the runtime: no randomness, no downloads, and no sleeps unless asked."""

from infercore import ConfigError, EngineConfig, EngineSpec, InferenceEngine, hookimpl
from infercore_dummy import counting, recurrent, stateful
from infercore_dummy.counting import DummyEngine
from infercore_dummy.stateful import StatefulEngine

__all__ = ["DummyEngine", "StatefulEngine"]

INFERCORE_API_VERSION = 1


@hookimpl
def infercore_engines() -> list[EngineSpec]:
    return [
        EngineSpec(
            "dummy",
            _create,
            summary="deterministic models for tests",
            priority=None,
            options=(*stateful.OPTIONS, *recurrent.OPTIONS),
            models={"dummy": counting.MODEL, **stateful.MODELS, **recurrent.MODELS},
            reads_checkpoints=False,
            tensor_parallel="machines",
        )
    ]


def _create(config: EngineConfig) -> InferenceEngine:
    if config.model_id in recurrent.MODELS:
        return recurrent.RecurrentEngine(config)
    if config.model_id in stateful.MODELS:
        if "states" in config.options:
            raise ConfigError("The engine option states is for dummy-recurrent.")
        return StatefulEngine(config)
    if config.options:
        raise ConfigError(f"The model dummy takes no options. {', '.join(config.options)} is for dummy-stateful.")
    return DummyEngine()
