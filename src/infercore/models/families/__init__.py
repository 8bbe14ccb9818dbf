"""The model families that come with the core."""

from infercore.models.families import gpt2, llama
from infercore.models.spec import Family

__all__: list[str] = []

BUILT_IN = (Family("llama", llama.read), Family("gpt2", gpt2.read))
