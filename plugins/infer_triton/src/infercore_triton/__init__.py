"""infercore in front of NVIDIA's Triton Inference Server, and inside it. This does not import Triton's client."""

from infercore import EngineConfig, EngineSpec, InferenceEngine, hookimpl
from infercore.plugins import Command

__all__: list[str] = []

INFERCORE_API_VERSION = 1


@hookimpl
def infercore_engines() -> list[EngineSpec]:
    return [
        EngineSpec(
            "triton",
            _create,
            summary="a model on a Triton Inference Server",
            devices=lambda: ["remote"],
            priority=None,
            dtypes=("float32", "float16", "bfloat16"),  # the engine on the server has the last word
            quantizations=("none", "int8", "int4"),
            options=("url", "model"),
            features=None,
            reads_weights=False,
        )
    ]


@hookimpl
def infercore_commands() -> list[Command]:
    return [Command("triton", _run, summary="Its 'export' writes a model repository.")]


def _create(config: EngineConfig) -> InferenceEngine:
    from infercore_triton.client.engine import TritonEngine

    return TritonEngine(config)


def _run(arguments: list[str]) -> None:
    from infercore_triton.command import run

    run(arguments)
