"""`infercore run`."""

import logging
import re
from pathlib import Path
from typing import Annotated, Any

import typer

import infercore
from infercore.cli.controls import control_settings
from infercore.cli.options import (
    cluster_settings,
    either,
    machine_settings,
    model_settings,
    option,
    shortcut_settings,
    with_options,
)

logger = logging.getLogger(__name__)

# OWNER/NAME, NAME:TAG, a file of weights, or a family's name with its version
_LIKE_A_MODEL = re.compile(
    r"[\w.~-]*(/[\w.:@-]+)+/?|[\w.-]+(:[\w.-]+)+|[\w.-]+\.(gguf|onnx)|[a-z-]{3,}\d[\w.-]*", re.ASCII
)


@with_options(control_settings, model_settings, machine_settings, cluster_settings, shortcut_settings)
def run(
    settings: dict[str, Any],
    prompt: Annotated[str | None, typer.Argument(help="Without one, read a pipe, or chat in the terminal.")] = None,
    raw: Annotated[bool, option("raw", "Continue the prompt as it is, with no chat template.")] = False,
    system: Annotated[str | None, option("system", "The system prompt.", "TEXT")] = None,
    score: Annotated[bool, option("score", "Print the plain prompt's log-probabilities as JSON.")] = False,
    source: Annotated[Path | None, option("input", "Run each request in this JSON Lines file.", "PATH")] = None,
    output: Annotated[Path | None, option("output", "Where their results go. A run resumes from it.", "PATH")] = None,
    stdin: Annotated[
        bool | None, either("stdin", "Wait for piped text to put before the prompt, or read none.")
    ] = None,
) -> None:
    """Stream one answer, chat in the terminal, or run a file of requests."""
    controls = settings.pop("controls")
    params = infercore.SamplingParams(**controls)
    if source is not None or output is not None:
        from infercore.cli.batch.runner import run_file

        if source is None or output is None or prompt is not None or system is not None or score:
            raise infercore.ConfigError("--input and --output go together, and with no prompt, --system or --score.")
        raise typer.Exit(run_file(settings, controls, source, output))
    from infercore.cli.conversation import converse

    if prompt and "model" not in settings and _LIKE_A_MODEL.fullmatch(prompt):
        logger.warning("%r is taken as the prompt. To run it as the model, give: -m %s", prompt, prompt)
    if (raw or score) and system is not None:
        raise infercore.ConfigError("--system needs the chat template, which --raw and --score turn off.")
    converse(settings, params, prompt, system, raw=raw or score, scores=score, stdin=stdin)
