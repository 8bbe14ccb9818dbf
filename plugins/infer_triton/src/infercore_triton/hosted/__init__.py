"""The models that run in Triton's Python backend. An exported `model.py` imports one of them by name."""

from infercore_triton.hosted.backend import FauxPilotModel, StageModel

__all__ = ["FauxPilotModel", "StageModel"]
