"""What a tuned engine builds on."""

from infercore.engine.config import EngineConfig
from infercore.engine.tuned import TunedEngine

__all__ = ["EngineConfig", "TunedEngine"]
