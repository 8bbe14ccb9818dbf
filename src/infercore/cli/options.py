"""The options that several commands share."""

import inspect
import json
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Annotated, Any, TypeAlias

import typer

import infercore
from infercore.cli import logs

_Command: TypeAlias = Callable[..., None]

MODEL_HELP = "A Hugging Face id, a folder, a .gguf or .onnx file, REPO:TYPE or ollama:NAME."


def local_models(incomplete: str) -> list[str]:
    """For the shell's completion. Given none, a shell offers files."""
    from infercore.models.inventory import local_names
    from infercore.plugins import Registry

    return [
        name for name in local_names(Registry.installed().checkpoint_formats.values()) if name.startswith(incomplete)
    ]


def option(name: str, text: str, metavar: str | None = None, *short: str, **settings: Any) -> Any:
    """Declare `--name`, which the variable `INFERCORE_NAME` also sets."""
    return typer.Option(f"--{name}", *short, help=text, metavar=metavar, envvar=_variable(name), **settings)


def either(name: str, text: str) -> Any:
    """The same for `--name` and `--no-name`."""
    return typer.Option(f"--{name}/--no-{name}", help=text, envvar=_variable(name))


def repeatable(name: str, text: str, metavar: str) -> Any:
    """The same for a list. Its variable holds one value or a JSON list, where the parser would split it at spaces."""

    def or_from_variable(values: list[str] | None) -> list[str]:
        if values or not (given := os.environ.get(_variable(name))):
            return values or []
        with suppress(ValueError):
            if isinstance(listed := json.loads(given), list) and all(isinstance(item, str) for item in listed):
                return listed
        return [given]

    text = f"{text} Repeatable.  [env var: {_variable(name)}]"
    return typer.Option(f"--{name}", help=text, metavar=metavar, callback=or_from_variable)


def integers(name: str, text: str) -> list[int]:
    """Read the value of `--name`."""
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise infercore.ConfigError(f"--{name} takes whole numbers with commas between them, not {text!r}.") from None


def _pairs(name: str, texts: list[str] | None) -> dict[str, str]:
    pairs = [text.partition("=") for text in texts or ()]
    if wrong := [key for key, equals, _ in pairs if not equals]:
        raise infercore.ConfigError(f"--{name} takes KEY=VALUE, not {wrong[0]!r}.")
    return {key: value for key, _, value in pairs}


def _variable(name: str) -> str:
    return f"INFERCORE_{name.upper().replace('-', '_')}"


def drop_service_variables() -> None:
    """Unset what Kubernetes sets for a Service named infercore, and Docker for such a link, where it is an option's."""
    if os.environ.get(_variable("port"), "").startswith(("tcp://", "udp://", "sctp://")):
        del os.environ[_variable("port")]
        if os.environ.get(_variable("name"), "").startswith("/"):
            del os.environ[_variable("name")]


def machine_settings(
    engine: Annotated[str | None, option("engine", "By default, the best that is installed.", "NAME")] = None,
    device: Annotated[str | None, option("device", "One of those that 'infercore engines' lists.", "NAME")] = None,
    threads: Annotated[int | None, option("threads", "By default, one for each performance core.", "N")] = None,
    memory: Annotated[str | None, option("memory", "The most for weights and KV cache, like 4GiB.", "SIZE")] = None,
    engine_option: Annotated[
        list[str] | None, repeatable("engine-option", "A setting of the engine.", "KEY=VALUE")
    ] = None,
    verbose: Annotated[bool, option("verbose", "Log more, and show tracebacks.")] = False,
) -> dict[str, Any]:
    logging.getLogger("infercore").setLevel(logging.DEBUG if verbose else logging.INFO)
    options = _pairs("engine-option", engine_option)
    return {"engine": engine, "device": device, "threads": threads, "memory": memory, "engine_options": options}


def model_settings(
    model: Annotated[
        str | None,
        option("model", MODEL_HELP, "ID_OR_PATH", "-m", autocompletion=local_models),
    ] = None,
    tokenizer: Annotated[str | None, option("tokenizer", "An id, a folder, or bytes.", "NAME")] = None,
    chat_template: Annotated[str | None, option("chat-template", "A Jinja file.", "PATH")] = None,
    lora: Annotated[str | None, option("lora", "A PEFT adapter to merge into the weights.", "DIR")] = None,
    pooling: Annotated[
        str | None, option("pooling", "Embed in this way, whatever the model's files say.", "mean|cls|last|none")
    ] = None,
    dtype: Annotated[
        str | None,
        option(
            "dtype", "The type to compute in. Alone, it turns off quantisation, but for a checkpoint's own.", "NAME"
        ),
    ] = None,
    quantize: Annotated[str | None, option("quantize", "How to hold the weights.", "none|int8|int4")] = None,
    kv_cache: Annotated[str | None, option("kv-cache", "Hold the KV cache in half the memory.", "int8")] = None,
    max_context: Annotated[
        int | None, option("max-context", "The most tokens in a prompt and its answer.", "N")
    ] = None,
    max_sequences: Annotated[int | None, option("max-sequences", "How many answers to generate at once.", "N")] = None,
) -> dict[str, Any]:
    limits = {"max_context": max_context, "max_sequences": max_sequences}
    return {
        "model": model,
        "tokenizer": tokenizer,
        "chat_template": chat_template,
        "lora": lora,
        "pooling": pooling,
        "dtype": dtype,
        "quantize": quantize,
        "kv_cache": kv_cache,
        **limits,
    }


def cluster_settings(
    peer: Annotated[list[str] | None, repeatable("peer", "A machine that runs 'infercore node'.", "HOST:PORT")] = None,
    discover: Annotated[bool, option("discover", "Find nodes on the local network.")] = False,
    strategy: Annotated[str | None, option("strategy", "By default latency. Or throughput, or ring.", "NAME")] = None,
    split: Annotated[
        str | None, option("split", "The layers of this machine, and then of each peer, like 10,10,10.", "COUNTS")
    ] = None,
    tensor_parallel: Annotated[
        int | None, option("tensor-parallel", "How many machines, or GPUs here, share each layer.", "N")
    ] = None,
    tensor_split: Annotated[
        str | None, option("tensor-split", "Their shares, like 3,1. By default, by speed and memory.", "SHARES")
    ] = None,
) -> dict[str, Any]:
    shares = None if tensor_split is None else integers("tensor-split", tensor_split)
    counts = None if split is None else integers("split", split)
    return {
        "peers": peer,
        "discover": discover,
        "strategy": strategy,
        "split": counts,
        "tensor_parallel": tensor_parallel,
        "tensor_split": shares,
    }


def fleet_settings(
    replicas: Annotated[int | None, option("replicas", "How many pipelines serve the model.", "N")] = None,
    launcher: Annotated[str | None, option("launcher", "What starts the nodes, such as ray.", "NAME")] = None,
    launcher_option: Annotated[
        list[str] | None, repeatable("launcher-option", "A setting of the launcher.", "KEY=VALUE")
    ] = None,
    nodes: Annotated[int | None, option("nodes", "How many the launcher starts for each replica.", "N")] = None,
) -> dict[str, Any]:
    options = _pairs("launcher-option", launcher_option)
    return {"replicas": replicas, "launcher": launcher, "launcher_options": options, "nodes": nodes}


def log_settings(
    log_format: Annotated[str, option("log-format", "How to write the log.", "text|json")] = "text",
) -> dict[str, Any]:
    if log_format not in ("text", "json"):
        raise infercore.ConfigError(f"--log-format is text or json, not {log_format!r}.")
    logs.write_as(logs.Json() if log_format == "json" else logs.Text())
    return {}


def shortcut_settings(
    speculate: Annotated[bool | None, either("speculate", "Speculative decoding, which is on by default.")] = None,
    draft_model: Annotated[str | None, option("draft-model", "A small model that drafts tokens.", "ID_OR_PATH")] = None,
    prefix_cache_dir: Annotated[
        str | None, option("prefix-cache-dir", "Keep long prompts' caches here, across restarts.", "DIR")
    ] = None,
    prefix_cache_size: Annotated[
        str | None, option("prefix-cache-size", "The most to keep there. By default 10GiB.", "SIZE")
    ] = None,
) -> dict[str, Any]:
    """The ways to spare the model work, for the commands that answer requests."""
    disk = {"prefix_cache_dir": prefix_cache_dir, "prefix_cache_size": prefix_cache_size}
    return {"speculate": speculate, "draft_model": draft_model, **disk}


def with_options(*groups: Callable[..., dict[str, Any]]) -> Callable[[_Command], _Command]:
    """Give a command the options of some groups. Its first parameter receives what they return, in one dict."""
    shared = {group: inspect.signature(group).parameters for group in groups}

    def decorate(command: _Command) -> _Command:
        _, *own = inspect.signature(command).parameters.values()

        @wraps(command)
        def wrapper(**arguments: Any) -> None:
            settings: dict[str, Any] = {}
            for group, names in shared.items():
                settings |= group(**{name: arguments.pop(name) for name in names})
            command({name: value for name, value in settings.items() if value is not None}, **arguments)

        parameters = [*own, *(parameter for each in shared.values() for parameter in each.values())]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate
