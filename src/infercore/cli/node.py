"""`infercore node`."""

import logging
import os
import signal
import sys
from typing import Annotated, Any

from infercore.cli.options import log_settings, machine_settings, option, with_options

logger = logging.getLogger(__name__)


@with_options(log_settings, machine_settings)
def node(
    settings: dict[str, Any],
    listen: Annotated[
        str | None, option("listen", "By default port 7411, on every interface if there is a token.", "HOST:PORT")
    ] = None,
    group_port: Annotated[
        int | None, option("group-port", "The port for tensor parallelism. By default, any free one.", "PORT")
    ] = None,
    discover: Annotated[bool, option("discover", "Let head nodes on the local network find this node.")] = False,
    name: Annotated[str | None, option("name", "By default, the host's name and the port.", "NAME")] = None,
    model: Annotated[
        str | None, option("model", "Run only this model, from this machine's copy.", "ID_OR_PATH")
    ] = None,
) -> None:
    """Lend this machine to a cluster."""
    import asyncio

    from infercore.llm import lend

    async def work() -> None:
        loop, leaving = asyncio.get_running_loop(), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(leaving.set))
        async with lend(listen=listen, group_port=group_port, name=name, discover=discover, model=model, **settings):
            await leaving.wait()
        logger.info("The node has left.")
        sys.stderr.flush()
        os._exit(0)  # a loading thread cannot be interrupted, and leaves no file half written

    asyncio.run(work())
