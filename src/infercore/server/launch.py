"""The server as `infercore serve` runs it."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from infercore.llm import AsyncLLM
from infercore.llm.pool import Pool
from infercore.plugins import Registry
from infercore.server import serving
from infercore.server.app import create_app
from infercore.server.routes import main_name

logger = logging.getLogger(__name__)


def run_server(
    settings: Mapping[str, Any],
    *,
    host: str,
    port: int,
    api_key: str | None,
    served_name: Sequence[str],
    strict_fields: bool,
    origins: Sequence[str],
    shutdown_timeout: float,
    added: Sequence[tuple[str, str]],
    on_demand: bool,
    keep_alive: float,
) -> None:
    """Serve until a signal stops it. `settings` are the arguments of the first model's `AsyncLLM`."""
    registry = Registry.installed()
    llm = AsyncLLM(**settings, registry=registry)
    pool = Pool(llm, main_name(served_name), added, on_demand=on_demand, keep_alive=keep_alive)
    app = create_app(
        llm,
        registry=registry,
        served_name=served_name,
        api_key=api_key,
        origins=origins,
        strict_fields=strict_fields,
        pool=pool,
    )
    with serving.listen(host, port) as listener:
        if api_key is None and not serving.is_loopback(listener):
            logger.warning("Anyone who can reach this machine can use the model. Set --api-key to prevent that.")
        serving.run(serving.serve(pool, app, listener, shutdown_timeout, owns_nodes="launcher" in settings))
