"""`infercore serve`."""

import logging
import os
from typing import Annotated, Any

import infercore
from infercore.cli.options import (
    cluster_settings,
    fleet_settings,
    log_settings,
    machine_settings,
    model_settings,
    option,
    repeatable,
    speculation_settings,
    with_options,
)

logger = logging.getLogger(__name__)


@with_options(log_settings, model_settings, machine_settings, cluster_settings, fleet_settings, speculation_settings)
def serve(
    settings: dict[str, Any],
    host: Annotated[str, option("host", "The address to listen on.", "ADDRESS")] = "127.0.0.1",
    port: Annotated[int, option("port", "0 takes any free port.", "N", min=0, max=65535)] = 8000,
    api_key: Annotated[str | None, option("api-key", "Require this bearer token.", "KEY")] = None,
    served_name: Annotated[str | None, option("served-name", "The model's name in the API.", "NAME")] = None,
    allow_origin: Annotated[list[str] | None, repeatable("allow-origin", "A web origin, or *.", "URL")] = None,
    max_queue: Annotated[int | None, option("max-queue", "How many answers may wait. More get a 429.", "N")] = None,
    recovery_timeout: Annotated[
        float | None, option("recovery-timeout", "Seconds that answers wait after a node is lost.", "N")
    ] = None,
    shutdown_timeout: Annotated[
        int, option("shutdown-timeout", "Seconds for answers to finish after SIGTERM.", "N", min=0, max=86_400)
    ] = 5,
) -> None:
    """Serve a model through a web page, and the APIs of OpenAI, Anthropic and others."""
    import asyncio

    from infercore.server import serving
    from infercore.server.app import create_app

    # The parser reads an empty variable as unset, which here would open the server to all.
    if not (api_key if api_key is not None else os.environ.get("INFERCORE_API_KEY", "unset")).strip():
        raise infercore.ConfigError("The API key is empty. Give one, or leave out --api-key and INFERCORE_API_KEY.")
    if max_queue is not None:
        settings["max_queue"] = max_queue
    if recovery_timeout is not None:
        settings["recovery_timeout"] = recovery_timeout
    llm = infercore.AsyncLLM(**settings)
    origins = [origin.rstrip("/") for origin in allow_origin or ()]
    app = create_app(llm, served_name=served_name, api_key=api_key, origins=origins)
    with serving.listen(host, port) as listener:
        if api_key is None and not serving.is_loopback(listener):
            logger.warning("Anyone who can reach this machine can use the model. Set --api-key to prevent that.")
        asyncio.run(serving.serve(llm, app, listener, shutdown_timeout, owns_nodes="launcher" in settings))
