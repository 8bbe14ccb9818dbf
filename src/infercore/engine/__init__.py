"""What a tuned engine builds on."""

from infercore.engine.config import EngineConfig
from infercore.engine.embeddings import Embeddings, LayerInputs
from infercore.engine.estimator import Footprint
from infercore.engine.machine import cache_dir
from infercore.engine.store import Store
from infercore.engine.tuned import TunedEngine

__all__ = ["Embeddings", "EngineConfig", "Footprint", "LayerInputs", "Store", "TunedEngine", "cache_dir"]
