"""The controls of `SamplingParams` as options, each under its own name."""

from typing import Annotated, Any

from infercore.cli.files import json_option
from infercore.cli.options import either, integers, option, repeatable

_JSON = (
    *("logit_bias", "dry_sequence_breakers", "logit_processors", "response_format"),
    *("tools", "documents", "chat_template_kwargs"),
)


def _json(name: str, text: str) -> Any:
    return option(name, text, "JSON|@FILE")


def control_settings(
    max_tokens: Annotated[int | None, option("max-tokens", "By default, to the end of the context.", "N")] = None,
    min_tokens: Annotated[int | None, option("min-tokens", "Do not stop before this many.", "N")] = None,
    thinking_budget: Annotated[int | None, option("thinking-budget", "The most tokens of reasoning.", "N")] = None,
    temperature: Annotated[float | None, option("temperature", "0 is greedy.", "X")] = None,
    top_k: Annotated[int | None, option("top-k", "Keep the N likeliest tokens.", "N")] = None,
    top_p: Annotated[float | None, option("top-p", "Keep the likeliest tokens up to this probability.", "X")] = None,
    min_p: Annotated[float | None, option("min-p", "Keep tokens this likely beside the best.", "X")] = None,
    seed: Annotated[int | None, option("seed", "Sample repeatably.", "N")] = None,
    beam_width: Annotated[int | None, option("beam-width", "Search so many beams, in place of sampling.", "N")] = None,
    length_penalty: Annotated[float | None, option("length-penalty", "Above 0 favours longer beams.", "X")] = None,
    diversity_rate: Annotated[float | None, option("diversity-rate", "Above 0 sets the beams apart.", "X")] = None,
    stop: Annotated[list[str] | None, repeatable("stop", "End the answer before this.", "TEXT")] = None,
    stop_token_ids: Annotated[str | None, option("stop-token-ids", "End the answer at these.", "ID,ID")] = None,
    stop_on_eol: Annotated[bool, option("stop-on-eol", "End the answer at a line end.")] = False,
    stop_on_double_eol: Annotated[bool, option("stop-on-double-eol", "End the answer at an empty line.")] = False,
    ignore_eos: Annotated[bool, option("ignore-eos", "Carry on past end-of-sequence tokens.")] = False,
    repetition_penalty: Annotated[float | None, option("repetition-penalty", "1 is off.", "X")] = None,
    presence_penalty: Annotated[float | None, option("presence-penalty", "From -2 to 2.", "X")] = None,
    frequency_penalty: Annotated[float | None, option("frequency-penalty", "From -2 to 2.", "X")] = None,
    logit_bias: Annotated[str | None, _json("logit-bias", 'What to add, by id, like {"7": -5}.')] = None,
    banned_token_ids: Annotated[str | None, option("banned-token-ids", "Never sample these.", "ID,ID")] = None,
    bad_words: Annotated[list[str] | None, repeatable("bad-words", "Never write this.", "TEXT")] = None,
    dry_multiplier: Annotated[float | None, option("dry-multiplier", "Penalise repetition. Try 0.8.", "X")] = None,
    dry_base: Annotated[float | None, option("dry-base", "The penalty's growth with each token.", "X")] = None,
    dry_allowed_length: Annotated[int | None, option("dry-allowed-length", "Allow shorter repeats.", "N")] = None,
    dry_range: Annotated[int | None, option("dry-range", "How many tokens to search.", "N")] = None,
    dry_sequence_breakers: Annotated[str | None, _json("dry-sequence-breakers", "What ends a repeat.")] = None,
    logit_processors: Annotated[str | None, _json("logit-processors", "Plugins' options, by name.")] = None,
    response_format: Annotated[str | None, _json("response-format", 'Like {"type": "json_object"}.')] = None,
    regex: Annotated[str | None, option("regex", "The answer matches this.", "PATTERN")] = None,
    choices: Annotated[list[str] | None, repeatable("choices", "The answer is one of these.", "TEXT")] = None,
    tools: Annotated[str | None, _json("tools", "A list of functions. Calls are printed as JSON.")] = None,
    tool_choice: Annotated[str | None, option("tool-choice", "auto, none, required, or a function.", "NAME")] = None,
    parallel_tool_calls: Annotated[bool | None, either("parallel-tool-calls", "Allow several calls.")] = None,
    documents: Annotated[str | None, _json("documents", "A list of passages, the best first.")] = None,
    suffix: Annotated[str | None, option("suffix", "With --raw, the text after the answer.", "TEXT")] = None,
    add_bos: Annotated[bool | None, either("add-bos", "Begin with the beginning-of-sequence token.")] = None,
    chat_template_kwargs: Annotated[str | None, _json("chat-template-kwargs", "The template's variables.")] = None,
    parse_special: Annotated[bool, option("parse-special", "Read special tokens in messages as tokens.")] = False,
) -> dict[str, Any]:
    """Return those that were given, under the one key `controls`."""
    given = {name: value for name, value in locals().items() if value not in (None, [])}
    for name in ("stop_on_eol", "stop_on_double_eol", "ignore_eos", "parse_special"):
        if not given[name]:
            del given[name]
    for name, value in given.items():
        if name in _JSON:
            given[name] = json_option(name.replace("_", "-"), value)
        elif name.endswith("_ids"):
            given[name] = integers(name.replace("_", "-"), value)
    if tool_choice not in (None, "auto", "none", "required"):
        given["tool_choice"] = {"function": {"name": tool_choice}}
    return {"controls": given}
