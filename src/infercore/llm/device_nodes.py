"""Starts a node for each further device of this machine, so that its GPUs can be a group."""

import asyncio
import json
import logging
import os
import signal
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from infercore.cluster import tasks
from infercore.contract import ConfigError, InfercoreError
from infercore.llm.factory import EngineFactory
from infercore.llm.node import lend
from infercore.plugins import Launch, Launcher

logger = logging.getLogger(__name__)

_RESTART_S = 1
# The working folder is taken off the path, since it may be a downloaded model's.
_PROGRAM = f"import sys; sys.path[:] = filter(None, sys.path); from {__name__} import be_node; be_node()"


def devices_from(first: str, count: int) -> list[str]:
    """Return so many devices, from `first` on. All the members of a group on the CPU share it."""
    kind, _, index = first.partition(":")
    if not (index or "0").isdecimal():
        raise ConfigError(f"There is no device {first!r}.")
    return [kind if kind == "cpu" else f"{kind}:{int(index or 0) + offset}" for offset in range(count)]


def launcher_of(devices: Sequence[str], trial: dict[str, Any]) -> Launcher:
    """Each node first makes an engine with the arguments `trial`, so that a missing device stops the start."""

    async def run(launch: Launch) -> None:
        await tasks.all_of(_keep(launch, index, device, trial) for index, device in enumerate(devices))

    return Launcher("device", run)


async def _keep(launch: Launch, index: int, device: str, trial: dict[str, Any]) -> None:
    name = f"cpu:{index + 1}" if device == "cpu" else device
    order, is_first = json.dumps([{**launch.settings, "name": name, "device": device}, trial]), True
    while True:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(sys.executable, "-c", _PROGRAM, stdin=pipe, stdout=pipe)
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            process.stdin.write(f"{order}\n".encode())
            address, fault = json.loads(await process.stdout.readline() or '[null, "Its process has ended."]')
            if address is not None:
                launch.report(0, index, address)
                await process.wait()
            elif is_first:
                raise ConfigError(f"{name} cannot be a member of the group. {fault}")
        finally:
            if process.returncode is None:
                process.kill()
            await process.communicate()
        logger.warning("The process for %s has ended, and is started again. %s", name, fault)
        is_first = False
        await asyncio.sleep(_RESTART_S)


def be_node() -> None:
    """Read the settings from standard input, report on standard output, and end when the input closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the head node too, which ends this
    asyncio.run(_lend())


async def _lend() -> None:
    settings, trial = json.loads(await asyncio.to_thread(sys.stdin.readline))
    with os.fdopen(os.dup(1), "w") as report:
        os.dup2(2, 1)  # libraries print there too
        tell = partial(print, file=report, flush=True)
        try:
            await EngineFactory(**trial, engine=settings["engine"], device=settings["device"]).estimate()
            async with lend(listen="127.0.0.1:0", **settings) as address:
                tell(json.dumps([address, ""]))
                await asyncio.to_thread(sys.stdin.read)
                os._exit(0)  # an engine's thread cannot be interrupted
        except InfercoreError as error:
            tell(json.dumps([None, str(error)]))
