"""`LLM` and `AsyncLLM`, which put the parts together."""

from infercore.llm.asynchronous import AsyncLLM
from infercore.llm.blocking import LLM
from infercore.llm.factory import EngineFactory
from infercore.llm.node import lend
from infercore.llm.options import Options

__all__ = ["LLM", "AsyncLLM", "EngineFactory", "Options", "lend"]
