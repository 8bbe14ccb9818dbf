"""What a plugin uses to register itself."""

from infercore.plugins.hooks import API_VERSION, Command, Dialect, EngineSpec, Launch, Launcher, hookimpl
from infercore.plugins.registry import Registry
from infercore.plugins.tool_format import ToolFormat

__all__ = [
    "API_VERSION",
    "Command",
    "Dialect",
    "EngineSpec",
    "Launch",
    "Launcher",
    "Registry",
    "ToolFormat",
    "hookimpl",
]
