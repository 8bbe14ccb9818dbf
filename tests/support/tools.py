"""Tools to offer, and tiny checkpoints whose templates and special tokens follow each family's conventions."""

from tokenizers import AddedToken, Tokenizer

from tests.support.checkpoints import VOCABULARY, edit_json, write_checkpoint

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Now.", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
QUESTION = {"role": "user", "content": "How is the weather in Oslo?"}

_NINE = "{% if c.id | length != 9 %}{{ raise_exception('An id has 9 characters.') }}{% endif %}"
_JSON = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
_ONLY_ONE = "{% if loop.length > 1 %}{{ raise_exception('One call a turn.') }}{% endif %}"
FAMILIES = {  # how each writes a call, and its special tokens
    "hermes": (f"<tool_call>\n{_JSON}\n</tool_call>", ["<tool_call>", "</tool_call>"]),
    "llama3": (_ONLY_ONE + _JSON.replace('"arguments"', '"parameters"'), ["<|python_tag|>"]),
    "mistral": (f"{_NINE}[TOOL_CALLS][{_JSON}]", ["[TOOL_CALLS]"]),
    "mistral named": (
        _NINE + "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}",
        ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
    ),
    "unknown": ("<invoke {{ c.function.name }} {{ c.function.arguments }}>", []),
}


def write_family(folder, name):
    call, special = FAMILIES[name]
    template = (
        "{% if tools %}Own tools: {{ tools | tojson }}{% endif %}"
        "{% for m in messages %}{{ m.role }}<|end_header_id|>{{ m.content }}"
        f"{{% for c in m.tool_calls %}}{call}{{% endfor %}}"
        "{% endfor %}assistant<|end_header_id|>"
    )
    return write_with(folder, template, special)


def write_with(folder, template, special=(), plain=()):
    write_checkpoint(folder, vocab_size=VOCABULARY + 8, num_hidden_layers=1)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in plain])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder
