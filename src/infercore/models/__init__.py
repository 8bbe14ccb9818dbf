"""Checkpoints, and the architecture that they describe. For authors of engines and of model families."""

from infercore.models.checkpoint import Checkpoint
from infercore.models.config import Config
from infercore.models.layers import AttentionSpec, ExpertsSpec, GatedDeltaNetSpec, LayerSpec, MlpSpec
from infercore.models.names import LayerNames, Stored, WeightNames
from infercore.models.packed import PackedMatrix
from infercore.models.quantization import QuantizedMatrix, level_outliers, quantize
from infercore.models.rope import Rotary
from infercore.models.spec import DecoderSpec, Family, NormSpec
from infercore.models.weights import Affine, DecoderWeights

__all__ = [
    "Affine",
    "AttentionSpec",
    "Checkpoint",
    "Config",
    "DecoderSpec",
    "DecoderWeights",
    "ExpertsSpec",
    "Family",
    "GatedDeltaNetSpec",
    "LayerNames",
    "LayerSpec",
    "MlpSpec",
    "NormSpec",
    "PackedMatrix",
    "QuantizedMatrix",
    "Rotary",
    "Stored",
    "WeightNames",
    "level_outliers",
    "quantize",
]
