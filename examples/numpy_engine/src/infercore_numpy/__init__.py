"""An engine for infercore in plain numpy."""

from infercore import EngineConfig, EngineSpec, InferenceEngine, hookimpl

INFERCORE_API_VERSION = 1


@hookimpl
def infercore_engines() -> list[EngineSpec]:
    return [EngineSpec("numpy", create, summary="plain numpy, as an example")]


def create(config: EngineConfig) -> InferenceEngine:
    from infercore_numpy.engine import NumpyEngine  # here, since a framework is slow to import

    return NumpyEngine(config)
