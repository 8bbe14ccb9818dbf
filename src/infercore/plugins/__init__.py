"""What a plugin uses to register itself."""

from infercore.plugins.hooks import API_VERSION, Command, EngineSpec, Launch, Launcher, hookimpl
from infercore.plugins.registry import Registry

__all__ = ["API_VERSION", "Command", "EngineSpec", "Launch", "Launcher", "Registry", "hookimpl"]
