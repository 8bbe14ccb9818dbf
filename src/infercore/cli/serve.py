"""`infercore serve`."""

import os
from typing import Annotated, Any

import typer

import infercore
from infercore.cli.options import (
    cluster_settings,
    fleet_settings,
    local_models,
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
    first: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="The same as --model.", autocompletion=local_models)
    ] = None,
    add_model: Annotated[
        list[str] | None, repeatable("add-model", "Another model, which loads when it is asked for.", "[NAME=]MODEL")
    ] = None,
    on_demand: Annotated[bool, option("on-demand", "Offer every model that 'infercore list' shows.")] = False,
    keep_alive: Annotated[
        str, option("keep-alive", "How long those stay loaded when idle. -1 is for ever.", "TIME")
    ] = "5m",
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
    """Serve models through a web page, and the APIs of OpenAI, Anthropic, Ollama and others."""
    from infercore.contract.durations import parse_duration
    from infercore.server.launch import run_server

    # The parser reads an empty variable as unset, which here would open the server to all.
    if not (api_key if api_key is not None else os.environ.get("INFERCORE_API_KEY", "unset")).strip():
        raise infercore.ConfigError("The API key is empty. Give one, or leave out --api-key and INFERCORE_API_KEY.")
    if first is not None:
        if settings.get("model", first) not in (first, os.environ.get("INFERCORE_MODEL")):
            raise infercore.ConfigError("Give one first model, as MODEL or with --model. --add-model offers another.")
        settings["model"] = first
    if (idle_seconds := parse_duration(keep_alive)) is None:
        raise infercore.ConfigError(f"--keep-alive takes seconds or a time such as 5m, not {keep_alive!r}.")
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
        added=[_named(each) for each in add_model or ()],
        on_demand=on_demand,
        keep_alive=idle_seconds,
    )


def _named(given: str) -> tuple[str, str]:
    """Return the name and the model of an `--add-model`."""
    name, _, model = given.partition("=")
    if not name:
        raise infercore.ConfigError(f"--add-model takes MODEL or NAME=MODEL, not {given!r}.")
    return (name, model) if model and not os.path.exists(os.path.expanduser(given)) else (given, given)
