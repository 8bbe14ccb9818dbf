"""Runs an open language model on whatever hardware you have."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from infercore.contract import (
        Batch,
        Capabilities,
        ConfigError,
        EngineError,
        Fork,
        InfercoreError,
        InferenceEngine,
        ModelError,
        ModelInfo,
        OverloadedError,
        RequestError,
        Row,
        RowOutput,
        Sampler,
        SamplerSettings,
        SamplingParams,
        Shard,
        StepResult,
        Tokenizer,
        TokenLogprob,
        UnavailableError,
    )
    from infercore.engine import EngineConfig, TunedEngine
    from infercore.frontend import Choice, Delta, Generation, Ranked, Result, Score, ToolCall, ToolCallDelta, Usage
    from infercore.llm import LLM, AsyncLLM
    from infercore.plugins import EngineSpec, hookimpl
    from infercore.sampling import LogitProcessor

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "AsyncLLM",
    "Batch",
    "Capabilities",
    "Choice",
    "ConfigError",
    "Delta",
    "EngineConfig",
    "EngineError",
    "EngineSpec",
    "Fork",
    "Generation",
    "InfercoreError",
    "InferenceEngine",
    "LogitProcessor",
    "ModelError",
    "ModelInfo",
    "OverloadedError",
    "Ranked",
    "RequestError",
    "Result",
    "Row",
    "RowOutput",
    "Sampler",
    "SamplerSettings",
    "SamplingParams",
    "Score",
    "Shard",
    "StepResult",
    "TokenLogprob",
    "Tokenizer",
    "ToolCall",
    "ToolCallDelta",
    "TunedEngine",
    "UnavailableError",
    "Usage",
    "hookimpl",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Names are imported on first use, so that `infercore --help` does not wait for numpy.
        if name in __all__:
            for package in ("contract", "sampling", "engine", "plugins", "frontend", "llm"):
                module = import_module(f"infercore.{package}")
                if name in module.__all__:
                    return getattr(module, name)
        raise AttributeError(f"module 'infercore' has no attribute {name!r}")
