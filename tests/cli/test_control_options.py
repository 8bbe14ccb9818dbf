import inspect
import json
from dataclasses import fields

from infercore import LLM, SamplingParams
from infercore.cli.controls import control_settings
from tests.support.processes import STATEFUL, error_of, infercore
from tests.support.tools import WEATHER


def test_every_control_of_one_answer_is_an_option():
    only_in_files = {"n", "logprobs", "prompt_logprobs", "continue_final_message"}
    assert {field.name for field in fields(SamplingParams)} - only_in_files == set(
        inspect.signature(control_settings).parameters
    )


def test_options_give_what_python_does():
    options = "--frequency-penalty", 1, "--logit-bias", '{"97": 2}', "--banned-token-ids", "98,99", "--bad-words", "e"
    done = infercore("run", *STATEFUL, "--raw", "Hi", "--max-tokens", 40, *options, "--documents", '["A fact."]')
    controls = {"logit_bias": {97: 2}, "banned_token_ids": [98, 99], "bad_words": ["e"], "documents": ["A fact."]}
    with LLM("dummy-stateful", engine="dummy") as llm:
        (result,) = llm.generate("Hi", SamplingParams(max_tokens=40, frequency_penalty=1, **controls))
        (score,) = llm.score("Hi")
    assert done.stdout == f"{result.text}\n"
    assert "1 of 1 documents" in done.stderr
    printed = json.loads(infercore("run", *STATEFUL, "--score", "Hi").stdout)
    assert (printed["texts"], printed["total"]) == (["H", "i"], score.total)


def test_calls_are_printed_as_json_and_reasoning_goes_to_stderr(tmp_path):
    (tools := tmp_path / "tools.json").write_text(json.dumps([WEATHER]), "utf-16")
    reply = '<think>Ask.</think><tool_call>[{"name": "weather", "arguments": {}}]</tool_call>'
    done = infercore("run", *STATEFUL, "--engine-option", f"reply={reply}", "--tools", f"@{tools}", "Hi")
    assert json.loads(done.stdout)["function"] == {"name": "weather", "arguments": "{}"}
    assert "Ask.\n" in done.stderr
    assert "--tools takes JSON" in error_of(infercore("run", *STATEFUL, "--tools", "weather", "Hi"))
