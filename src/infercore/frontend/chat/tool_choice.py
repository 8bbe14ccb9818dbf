"""What a request's `tool_choice` means."""

from collections.abc import Mapping
from typing import Any

from infercore.contract import SamplingParams
from infercore.contract.params import SHAPES


def offered_tools(params: SamplingParams) -> list[Mapping[str, Any]]:
    """Those that the model is shown."""
    return [] if params.tool_choice == "none" else list(params.tools)


def callable_functions(params: SamplingParams) -> list[Mapping[str, Any]]:
    functions = [tool["function"] for tool in offered_tools(params)]
    if not isinstance(choice := params.tool_choice, Mapping):
        return functions
    names = {each["function"]["name"] for each in choice.get("allowed_tools", {}).get("tools", [choice])}
    return [each for each in functions if each["name"] in names]


def must_call(params: SamplingParams) -> bool:
    choice = params.tool_choice
    mode = choice.get("allowed_tools", {}).get("mode") if isinstance(choice, Mapping) else choice
    return mode not in ("auto", "none")


def may_call_several(params: SamplingParams) -> bool:
    return params.parallel_tool_calls and not (
        isinstance(choice := params.tool_choice, Mapping) and "function" in choice
    )


def needs_grammar(params: SamplingParams) -> bool:
    functions = callable_functions(params)
    is_narrowed = 0 < len(functions) < len(params.tools)
    has_shape = any(getattr(params, name) for name in SHAPES)
    return has_shape or must_call(params) or is_narrowed or any(each.get("strict") for each in functions)
