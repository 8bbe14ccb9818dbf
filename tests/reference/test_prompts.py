"""Tokenizers and chat templates, token for token against `transformers`."""

import json

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, Qwen3_5Tokenizer

from infercore.models import Checkpoint
from infercore.models.hub import tokenizer_folder
from infercore.models.vocabulary import read_tokenizer
from tests.support.checkpoints import edit_json

pytestmark = pytest.mark.slow

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
TEXTS = [
    "Hello, world! It'S 12345 o'clock.\r\n\n  def f():\n\t\treturn 'e\u0301 中文 😀'",
    " <|endoftext|> x<|tool|>  ",
    "#version",
]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Météo <now> & 'here'",
            "parameters": {"type": "object", "properties": {"town": {"type": "string"}}, "required": ["town"]},
        },
    }
]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"town": "Zürich", "days": 2}}}
PLAIN = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " Rain? {{ x }} "}]
CALLED = [
    *PLAIN,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": '{"rain": true}'},
]
# It uses what the templates of Llama 3, Qwen, Mistral and SmolLM3 use.
TEMPLATE = """{{- bos_token }}
{%- set state = namespace(calls=0) %}
{%- if documents is not none %}{{ raise_exception('No documents') }}{% endif %}
Year: {{ strftime_now('%Y') }}
    {% if tools is not none %}
        {% for tool in tools %}
{{ tool | tojson(indent=4) }} {{ tool.function.parameters | tojson(separators=(',', ':'), sort_keys=True) }}
        {% endfor %}
    {% endif %}
{% for message in messages[::-1][::-1] %}
    {% if message.role == 'system' and loop.first %}{% continue %}{% endif %}
<|im_start|>{{ message['role'] }}
    {% generation %}{{ message.content.split('</think>')[-1] | trim }}{% endgeneration %}
    {% for call in message.tool_calls | default([]) %}
        {% set state.calls = state.calls + 1 %}
{{ state.calls }}. {{ call.function | tojson }}
    {% endfor %}
{{- eos_token + '\\n' }}
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}
"""


async def assert_same_prompts(folder, reference):
    ours = read_tokenizer(folder, [], 10**6)
    for messages, tools in ((PLAIN, None), (PLAIN[1:], None), (PLAIN, TOOLS), (CALLED, TOOLS)):
        expected = reference.apply_chat_template(messages, tools=tools, add_generation_prompt=True)["input_ids"]
        assert await ours.encode(ours.render_chat(messages, {"tools": tools}), add_special_tokens=False) == expected


async def test_a_real_template():
    await assert_same_prompts(Checkpoint(SMOL).folder, AutoTokenizer.from_pretrained(SMOL))


@pytest.mark.parametrize("in_files", [True, False], ids=["in files", "in the config"])
@pytest.mark.parametrize(
    "templates", [TEMPLATE, {"default": "{{ messages[-1].content }}", "tool_use": TEMPLATE}], ids=["one", "a list"]
)
async def test_a_template_with_tools_however_it_is_saved(tmp_path, templates, in_files):
    reference = AutoTokenizer.from_pretrained(SMOL)
    reference.chat_template = templates
    reference.save_pretrained(tmp_path, save_jinja_files=in_files)
    assert (tmp_path / "chat_template.jinja").exists() == in_files
    await assert_same_prompts(tmp_path, AutoTokenizer.from_pretrained(tmp_path))


@pytest.mark.parametrize("legacy", [True, False])
async def test_a_tokenizer_like_llama_2s_puts_spaces_where_transformers_does(tmp_path, legacy):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "[", "▁["]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "[")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = "{% for m in messages %}{{ bos_token }}[INST] {{ m.content }} [/INST]{{ eos_token }}{% endfor %}"
    special = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=legacy, **special)
    await assert_same_prompts(tmp_path, AutoTokenizer.from_pretrained(tmp_path))


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "CodeGenTokenizer", "Qwen2Tokenizer"])
async def test_a_vocabulary_with_merges_needs_no_tokenizer_json(tmp_path, kind):
    model = json.loads((tokenizer_folder(GPT2) / "tokenizer.json").read_bytes())["model"]
    (tmp_path / "vocab.json").write_text(json.dumps(model["vocab"]))
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    (tmp_path / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]), "utf-8")
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=kind)
    edit_json(tmp_path / "added_tokens.json", **{"<|tool|>": 50257, "\t\t": 50258})
    ours, reference = read_tokenizer(tmp_path, [], 10**6), AutoTokenizer.from_pretrained(tmp_path)
    assert (ours.vocab_size, ours.eos_token_ids) == (50259, {50256})
    for text in TEXTS:
        ids = reference.encode(text)
        assert await ours.encode(text) == ids
        assert await ours.decode(ids) == reference.decode(ids, skip_special_tokens=True)


async def test_qwen3_5_counts_combining_marks_as_letters_though_it_names_qwen2s_class(tmp_path):
    pieces = [*pre_tokenizers.ByteLevel.alphabet(), "aà", "<|endoftext|>"]  # à is the first byte of the mark
    vocabulary, text = {piece: index for index, piece in enumerate(pieces)}, f"a\u093f {TEXTS[0]}"
    edit_json(tmp_path / "vocab.json", **vocabulary)
    (tmp_path / "merges.txt").write_text("a à\n", "utf-8")
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    edit_json(tmp_path / "config.json", model_type="qwen3_5")
    expected = Qwen3_5Tokenizer(vocab=vocabulary, merges=[("a", "à")]).encode(text)
    assert await read_tokenizer(tmp_path, [], 10**6).encode(text) == expected
    assert expected[0] == vocabulary["aà"]
