"""The built-in tool-call formats."""

import re
from dataclasses import replace

from infercore.plugins.tool_format import ToolFormat

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_PYTHON_TAG, _CALLS, _CALL_ID, _ARGS = "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
NAME = r"(?P<name>[\w.:-]{1,128})"

# Calls that are JSON objects

HERMES = ToolFormat(
    name="hermes",
    sign=r'<tool_call>\s*\{\s*"(name|arguments)"',
    opener=_OPENER,
    before="\n",
    between=f"\n{_CLOSER}\n{_OPENER}\n",
    after=f"\n{_CLOSER}",
    closer=_CLOSER,
    markers=(_OPENER, _CLOSER),
)


def _json_list(name: str, opener: str, closer: str = "") -> ToolFormat:
    sign = re.escape(opener) + r"\s*\["
    markers = (opener, closer) if closer else (opener,)
    return ToolFormat(
        name=name, sign=sign, opener=opener, before="[", after=f"]{closer}", closer=closer, markers=markers
    )


SMOLLM2 = _json_list("smollm2", _OPENER, _CLOSER)
MISTRAL = replace(_json_list("mistral", _CALLS), sign=r"\[TOOL_CALLS\]\s*\[\s*\{", id_length=9)
NEMOTRON = _json_list("nemotron", "<TOOLCALL>", "</TOOLCALL>")
APRIEL = replace(_json_list("apriel", "<tool_calls>", "</tool_calls>"), sign=r'<tool_calls>\s*\[?\{"name"')
PHI4_MINI = _json_list("phi4-mini", "<|tool_call|>", "<|/tool_call|>")
LLAMA3 = ToolFormat(
    name="llama3",
    sign=r'<\|end_header_id\|>\s*(<\|python_tag\|>)?\{"name": "\w+", "parameters": ',
    opener=_PYTHON_TAG,
    call='{"name": "NAME", "parameters": ARGUMENTS}',
    between="; ",
    is_bare=True,
    markers=(_PYTHON_TAG,),
    one_call_per_message=True,
)

# A name, and then arguments that are JSON or like it

MISTRAL_NAMED = ToolFormat(
    name="mistral-named",
    sign=r"\[TOOL_CALLS\]\w+(\[CALL_ID\]\w+)?\[ARGS\]",
    opener=_CALLS,
    call=f"NAME{_ARGS}ARGUMENTS",
    between=_CALLS,
    markers=(_CALLS, _CALL_ID, _ARGS),
    head=rf"\[TOOL_CALLS\]\s*{NAME}(?:\[CALL_ID\]\w*)?(?:\[ARGS\]|(?=\{{))",
    id_length=9,
)
FUNCTIONARY = ToolFormat(
    name="functionary",
    sign=r"<function=\w+>\{",
    opener="<function=",
    call="NAME>ARGUMENTS</function>",
    between="<function=",
)
_BEGIN, _END = "<\uff5ctool\u2581call{}\u2581begin\uff5c>", "<\uff5ctool\u2581call{}\u2581end\uff5c>"
_SEPARATOR = "<\uff5ctool\u2581sep\uff5c>"
DEEPSEEK = ToolFormat(
    name="deepseek",
    sign=rf"{_SEPARATOR}\{{",
    opener=_BEGIN.format("s"),
    call=f"{_BEGIN.format('')}NAME{_SEPARATOR}ARGUMENTS{_END.format('')}",
    between="",
    after=_END.format("s"),
    closer=_END.format("s"),
    markers=(_SEPARATOR, *(tag.format(ending) for tag in (_BEGIN, _END) for ending in ("", "s"))),
)
DEEPSEEK_R1 = replace(
    DEEPSEEK,
    name="deepseek-r1",
    sign=rf"function{_SEPARATOR}\w+\n```json",
    call=f"{_BEGIN.format('')}function{_SEPARATOR}NAME\n```json\nARGUMENTS\n```{_END.format('')}",
    between="\n",
)
GEMMA4 = ToolFormat(
    name="gemma4",
    sign=r"<\|tool_call>call:\w+\{",
    opener="<|tool_call>",
    call="call:NAMEARGUMENTS",
    quote='<|"|>',
    between="<tool_call|><|tool_call>",
    after="<tool_call|>",
    closer="<tool_call|>",
    markers=("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|turn>"),
    ends=("<|tool_response>",),
    reasoning=("<|channel>thought", "<channel|>"),
    filler=r"<\|turn>(?:model\n)?|<\|channel>",
)
_CHANNEL, _TYPE = r"<\|channel\|>\w+", r"(?: *(?:<\|constrain\|> *)?\w+)?"
_HEADER = rf"(?:{_CHANNEL} ?)?to=RECIPIENT{NAME}(?:{_CHANNEL})?{_TYPE}<\|message\|>"
HARMONY_RECIPIENT = _HEADER.replace("RECIPIENT", r"(?!functions\.|assistant\b)")
"""The header of a message to anything but a function."""
HARMONY = ToolFormat(
    name="harmony",
    sign=r"to=functions\.\w+<\|channel\|>commentary",
    opener="<|channel|>commentary to=functions.",
    call="NAME <|constrain|>json<|message|>ARGUMENTS",
    between="<|end|><|start|>assistant<|channel|>commentary to=functions.",
    markers=("<|channel|>", "<|constrain|>", "<|message|>", "<|start|>", "<|end|>"),
    ends=("<|call|>", "<|return|>"),
    head=_HEADER.replace("RECIPIENT", r"functions\."),
    reasoning=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    content_opener="<|channel|>final<|message|>",
    filler=(
        rf"<\|end\|>|<\|start\|>(?:assistant)?|{_CHANNEL}(?: to=assistant)?(?=<\|channel)"
        rf"|{_CHANNEL}(?: to=assistant)?{_TYPE}<\|message\|>"
    ),
)

# Arguments in tags

QWEN_XML = ToolFormat(
    name="qwen-xml",
    sign=r"<tool_call>\s*<function=\w+>\s*<parameter=",
    opener=_OPENER,
    before="\n",
    call="<function=NAME>\nARGUMENTS</function>",
    argument="<parameter=KEY>\nVALUE\n</parameter>\n",
    between=HERMES.between,
    after=HERMES.after,
    closer=_CLOSER,
    markers=HERMES.markers,
    head=rf"(?:<tool_call>\s*)?<function={NAME}>",  # Qwen3-Coder often leaves out the opener
)
GLM = ToolFormat(
    name="glm",
    sign=r"<tool_call>\w+<arg_key>",
    opener=_OPENER,
    call="NAMEARGUMENTS",
    argument="<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>",
    between=_CLOSER + _OPENER,
    after=_CLOSER,
    closer=_CLOSER,
    markers=(_OPENER, _CLOSER, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ends=("<|observation|>",),
)
GLM_LINES = replace(
    GLM,
    name="glm-lines",
    sign=r"<tool_call>\w+\n<arg_key>",
    call="NAME\nARGUMENTS",
    argument="<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n",
    between=f"{_CLOSER}\n{_OPENER}",
)

FORMATS = (
    *(HERMES, SMOLLM2, LLAMA3, MISTRAL, MISTRAL_NAMED, QWEN_XML, GLM, GLM_LINES, GEMMA4, HARMONY),
    *(NEMOTRON, APRIEL, FUNCTIONARY, DEEPSEEK, DEEPSEEK_R1, PHI4_MINI),
)
IMPLIED_FORMATS = (
    ("<|assistant|>", PHI4_MINI),
    ("[INST]", MISTRAL_NAMED),
    ("[INST]", MISTRAL),
    ("<\uff5cUser\uff5c>", DEEPSEEK_R1),
)
"""For templates that write no calls: what such a one writes, and the format if the vocabulary has all its markers."""
