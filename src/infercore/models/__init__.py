"""Checkpoints, and the architecture that they describe. For authors of engines, families and checkpoint formats."""

from infercore.models.blocks import FLOATS, BlockFormat, BlockMatrix, Codes
from infercore.models.checkpoint import Checkpoint
from infercore.models.config import Config
from infercore.models.formats import CheckpointContents, CheckpointFormat, TensorPlace
from infercore.models.ggml import SCALED_BLOCKS
from infercore.models.hub import HubFiles
from infercore.models.layers import ExpertsSpec, LayerSpec, MlpSpec
from infercore.models.mixers import AttentionSpec, GatedDeltaNetSpec, LatentAttentionSpec
from infercore.models.names import LayerNames, Stored, WeightNames
from infercore.models.packed import PackedMatrix
from infercore.models.quantization import QuantizedMatrix, level_outliers, quantize
from infercore.models.rope import Rotary
from infercore.models.spec import DecoderSpec, Family, NormSpec
from infercore.models.weights import Affine, DecoderWeights

__all__ = [
    "FLOATS",
    "SCALED_BLOCKS",
    "Affine",
    "AttentionSpec",
    "BlockFormat",
    "BlockMatrix",
    "Checkpoint",
    "CheckpointContents",
    "CheckpointFormat",
    "Codes",
    "Config",
    "DecoderSpec",
    "DecoderWeights",
    "ExpertsSpec",
    "Family",
    "GatedDeltaNetSpec",
    "HubFiles",
    "LatentAttentionSpec",
    "LayerNames",
    "LayerSpec",
    "MlpSpec",
    "NormSpec",
    "PackedMatrix",
    "QuantizedMatrix",
    "Rotary",
    "Stored",
    "TensorPlace",
    "WeightNames",
    "level_outliers",
    "quantize",
]
