"""`infercore run`."""

from typing import Annotated, Any

import typer

from infercore.cli.options import machine_settings, model_settings, option, repeatable, with_options


@with_options(model_settings, machine_settings)
def run(
    settings: dict[str, Any],
    prompt: Annotated[str | None, typer.Argument(help="Without one, read a pipe, or chat in the terminal.")] = None,
    raw: Annotated[bool, option("raw", "Continue the prompt as it is, with no chat template.")] = False,
    system: Annotated[str | None, option("system", "The system prompt.", "TEXT")] = None,
    max_tokens: Annotated[int | None, option("max-tokens", "By default, to the end of the context.", "N")] = None,
    temperature: Annotated[float | None, option("temperature", "0 is greedy.", "X")] = None,
    top_k: Annotated[int | None, option("top-k", "Keep the N likeliest tokens.", "N")] = None,
    top_p: Annotated[float | None, option("top-p", "Keep the likeliest tokens up to this probability.", "X")] = None,
    min_p: Annotated[float | None, option("min-p", "Keep tokens this likely beside the best.", "X")] = None,
    seed: Annotated[int | None, option("seed", "Sample repeatably.", "N")] = None,
    stop: Annotated[list[str] | None, repeatable("stop", "End the answer before this.", "TEXT")] = None,
    ignore_eos: Annotated[bool, option("ignore-eos", "Carry on past end-of-sequence tokens.")] = False,
) -> None:
    """Stream one answer, or chat in the terminal."""
    from infercore import ConfigError, SamplingParams
    from infercore.cli.conversation import converse

    if raw and system is not None:
        raise ConfigError("--system needs the chat template, which --raw turns off.")
    params = SamplingParams(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
        stop=stop or (),
        ignore_eos=ignore_eos,
    )
    converse(settings, params, prompt, system, raw=raw)
