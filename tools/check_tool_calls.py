"""A real model reasons, calls a tool in its own format, and uses the result: python -m tools.check_tool_calls

It talks to the server through OpenAI's client, streaming, and samples with the model's defaults.
"""

import json
from typing import Any

import openai

from benchmarks.servers import INFERCORE, server

MODEL, SEEDS, BUDGET = "HuggingFaceTB/SmolLM3-3B", range(3), 24
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "description": "The weather now.", "parameters": CITY}}
QUESTION = {"role": "user", "content": "How warm is it in Oslo right now?"}


def turn(client: openai.OpenAI, messages: list[Any], seed: int, **controls: Any) -> dict[str, Any]:
    options: dict[str, Any] = {"tools": [TOOL], "seed": seed, "max_tokens": 1500, "extra_body": controls}
    with client.chat.completions.stream(model=MODEL, messages=messages, **options) as stream:
        pieces = sum(event.type == "tool_calls.function.arguments.delta" for event in stream)
        message = stream.get_final_completion().choices[0].message.model_dump(exclude_none=True)
    print(f"Seed {seed}, {pieces} pieces of arguments: {json.dumps(message, ensure_ascii=False)}", flush=True)
    return message


def round_trip(client: openai.OpenAI, seed: int, **controls: Any) -> bool:
    asking = turn(client, [QUESTION], seed, **controls)
    calls = asking.get("tool_calls", [])
    if not asking.get("reasoning_content") or len(calls) != 1 or "Oslo" not in calls[0]["function"]["arguments"]:
        return False
    result = {"role": "tool", "tool_call_id": calls[0]["id"], "content": '{"celsius": 17, "sky": "clear"}'}
    answer = turn(client, [QUESTION, asking, result], seed, **controls)
    return "17" in answer.get("content", "") and not answer.get("tool_calls")


def main() -> None:
    with server(*INFERCORE, "serve", "--model", MODEL, "--max-context", 4096) as http:
        client = openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key="none", timeout=1800)
        passed = [round_trip(client, seed, **more) for more in ({}, {"thinking_budget": BUDGET}) for seed in SEEDS]
    print(f"{sum(passed)} of {len(passed)} round trips were completed, half of them with a thinking budget.")
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
