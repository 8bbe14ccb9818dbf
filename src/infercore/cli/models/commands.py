"""The three commands. What they work on is imported only when one runs, which keeps --help quick."""

import json
import logging
import sys
from typing import Annotated, Any

import typer

import infercore
from infercore.cli.options import local_models, option
from infercore.cli.terminal import printable, table


def pull(model: Annotated[str, typer.Argument(help="A Hugging Face id, or REPO:TYPE for a GGUF file.")]) -> None:
    """Download a model, so that it runs with no network, and 'serve --on-demand' offers it."""
    from infercore.engine.sizes import format_size
    from infercore.models.card import card_of
    from infercore.models.checkpoint import fetch_all
    from infercore.models.model import CheckpointModel
    from infercore.plugins import Registry

    logging.getLogger("infercore").setLevel(logging.INFO)
    fetch_all(checkpoint := Registry.installed().checkpoint(model))
    print(printable(f"{model} is on this machine: {format_size(card_of(CheckpointModel(model, checkpoint)).size)}."))


def list_models(as_json: Annotated[bool, option("json", "Print JSON, with sizes in bytes.")] = False) -> None:
    """Show the models on this machine, with the size of each and of infercore's converted copies."""
    from infercore.cli.models.stored import stored_models
    from infercore.engine.sizes import format_size

    rows: list[dict[str, Any]] = [
        {"model": each.name, "task": each.task, "size": each.size, "converted": each.converted_size}
        for each in stored_models()
    ]
    if as_json:
        print(json.dumps(rows, indent=2))
    elif not rows:
        print("There are no models yet. Get one with: infercore pull HuggingFaceTB/SmolLM2-360M-Instruct")
    else:
        rows.append({"model": "In all", "task": " "} | {n: sum(row[n] for row in rows) for n in ("size", "converted")})
        cells = [
            (row["model"], row["task"] or "-", *(format_size(row[n]) if row[n] else "-" for n in ("size", "converted")))
            for row in rows
        ]
        print(printable("\n".join(table([("MODEL", "TASK", "SIZE", "CONVERTED"), *cells]))))


def rm(
    model: Annotated[str, typer.Argument(help="As 'infercore list' shows it.", autocompletion=local_models)],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Delete from Hugging Face's cache without asking.")] = False,
) -> None:
    """Delete a model's converted copies, and if you agree, its download. Your own files and Ollama's always stay."""
    from infercore.cli.models.stored import copies_of, delete, download_of, size_of
    from infercore.engine.sizes import format_size

    copies, download = copies_of(model), download_of(model)
    if not (copies or download):
        raise infercore.ConfigError(f"There is no download or converted copy of {model!r}. See 'infercore list'.")
    if copies:
        size = format_size(size_of(copies))
        delete(copies)
        print(printable(f"Deleted {size} of converted copies of {model}."))
    if download:
        size = format_size(size_of(download))
        question = printable(f"{model} has {size} in Hugging Face's cache, which other programs share.")
        if not (yes or (sys.stdin and sys.stdin.isatty())):
            raise infercore.ConfigError(f"{question} To delete that too, add --yes.")
        if yes or typer.confirm(f"{question} Delete it?"):
            delete(download)
            print(printable(f"Deleted {size} of {model} from Hugging Face's cache."))
