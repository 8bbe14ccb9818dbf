"""The types that the core and every engine share. They need only numpy."""

from infercore.contract.arrays import Array
from infercore.contract.batch import Batch, Fork, Row, RowOutput, StepResult
from infercore.contract.cache import CacheLayout, CachePart, MemoryPool
from infercore.contract.capabilities import Capabilities, DeviceFigures, ModelInfo
from infercore.contract.costs import Costs, LayerCosts
from infercore.contract.engine import InferenceEngine
from infercore.contract.errors import (
    ConfigError,
    EngineError,
    InfercoreError,
    ModelError,
    OverloadedError,
    RequestError,
    UnavailableError,
)
from infercore.contract.group import Collective, Group
from infercore.contract.logprobs import TokenLogprob
from infercore.contract.params import SamplingParams
from infercore.contract.sampler import Sampler, SamplerSettings
from infercore.contract.shard import Shard
from infercore.contract.tokenizer import Message, Tokenizer
from infercore.contract.whole import WholeRequest

__all__ = [
    "Array",
    "Batch",
    "CacheLayout",
    "CachePart",
    "Capabilities",
    "Collective",
    "ConfigError",
    "Costs",
    "DeviceFigures",
    "EngineError",
    "Fork",
    "Group",
    "InfercoreError",
    "InferenceEngine",
    "LayerCosts",
    "MemoryPool",
    "Message",
    "ModelError",
    "ModelInfo",
    "OverloadedError",
    "RequestError",
    "Row",
    "RowOutput",
    "Sampler",
    "SamplerSettings",
    "SamplingParams",
    "Shard",
    "StepResult",
    "TokenLogprob",
    "Tokenizer",
    "UnavailableError",
    "WholeRequest",
]
