"""The server as `infercore serve` runs it."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from infercore.llm import AsyncLLM
from infercore.plugins import Registry
from infercore.server import serving
from infercore.server.app import create_app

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
) -> None:
    """Serve the model until a signal stops it. `settings` are the arguments of `AsyncLLM`."""
    registry = Registry.installed()
    llm = AsyncLLM(**settings, registry=registry)
    app = create_app(
        llm, registry=registry, served_name=served_name, api_key=api_key, origins=origins, strict_fields=strict_fields
    )
    with serving.listen(host, port) as listener:
        if api_key is None and not serving.is_loopback(listener):
            logger.warning("Anyone who can reach this machine can use the model. Set --api-key to prevent that.")
        serving.run(serving.serve(llm, app, listener, shutdown_timeout, owns_nodes="launcher" in settings))
