"""`infercore serve`."""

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
    shortcut_settings,
    with_options,
)


@with_options(log_settings, model_settings, machine_settings, cluster_settings, fleet_settings, shortcut_settings)
def serve(
    settings: dict[str, Any],
    host: Annotated[str, option("host", "The address to listen on.", "ADDRESS")] = "127.0.0.1",
    port: Annotated[int, option("port", "0 takes any free port.", "N", min=0, max=65535)] = 8000,
    api_key: Annotated[str | None, option("api-key", "Require this bearer token.", "KEY")] = None,
    served_name: Annotated[
        list[str] | None, repeatable("served-name", "The model's name in the API, or a pattern like claude-*.", "NAME")
    ] = None,
    strict_fields: Annotated[bool, option("strict-fields", "Refuse unknown fields, and do not ignore them.")] = False,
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
    from infercore.server.launch import run_server

    # The parser reads an empty variable as unset, which here would open the server to all.
    if not (api_key if api_key is not None else os.environ.get("INFERCORE_API_KEY", "unset")).strip():
        raise infercore.ConfigError("The API key is empty. Give one, or leave out --api-key and INFERCORE_API_KEY.")
    if max_queue is not None:
        settings["max_queue"] = max_queue
    if recovery_timeout is not None:
        settings["recovery_timeout"] = recovery_timeout
    run_server(
        settings,
        host=host,
        port=port,
        api_key=api_key,
        served_name=served_name or (),
        strict_fields=strict_fields,
        origins=[origin.rstrip("/") for origin in allow_origin or ()],
        shutdown_timeout=shutdown_timeout,
    )
