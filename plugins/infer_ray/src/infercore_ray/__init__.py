"""The ray launcher: a model's nodes as actors on an existing Ray cluster."""

import asyncio
import os
from importlib import import_module

from infercore import hookimpl
from infercore.plugins import Launch, Launcher
from infercore_ray.resources import OPTIONS, Resources

__all__: list[str] = []

INFERCORE_API_VERSION = 1


@hookimpl
def infercore_launchers() -> list[Launcher]:
    return [Launcher("ray", _run, summary="It starts nodes as actors on a Ray cluster.", options=OPTIONS)]


async def _run(launch: Launch) -> None:
    resources = Resources.of(launch)
    # Ray reads this as it loads. It would otherwise answer the server's SIGTERM with a stack dump.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    launching = await asyncio.to_thread(import_module, "infercore_ray.launcher")
    await launching.run(launch, resources)
