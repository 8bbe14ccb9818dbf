import pytest

from infercore import RequestError
from infercore.models import Checkpoint
from infercore.tokenization.template import ChatTemplate
from tests.support.checkpoints import BOS, edit_json, write_checkpoint

MESSAGES = [{"role": "user", "content": "{{ 1 + 1 }} <é>"}]


def test_a_message_is_text_and_not_template():
    assert ChatTemplate("{{ messages[0].content }}").render(MESSAGES) == "{{ 1 + 1 }} <é>"


def test_tojson_does_not_escape_or_sort():
    assert (
        ChatTemplate("{{ messages[0] | tojson }}").render(MESSAGES) == '{"role": "user", "content": "{{ 1 + 1 }} <é>"}'
    )


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "template"),
        (None, "no chat template"),
    ],
)
def test_a_template_that_fails_says_why(source, reason):
    with pytest.raises(RequestError, match=reason):
        ChatTemplate(source).render(MESSAGES)


@pytest.mark.parametrize("text", ["hi", "<s>hi", "x" * 5000])
async def test_a_prompt_has_exactly_one_bos(tiny_llama, text):
    tokens = await Checkpoint(str(tiny_llama)).tokenizer.encode(text)
    assert tokens[0] == BOS
    assert tokens.count(BOS) == 1


def test_a_template_is_found_in_a_list_or_in_its_own_file(tmp_path):
    folder = write_checkpoint(tmp_path)
    listed = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    edit_json(folder / "tokenizer_config.json", chat_template=listed)
    assert Checkpoint(str(folder)).tokenizer.render_chat(MESSAGES) == "listed"
    (folder / "chat_template.jinja").write_text("own file")
    assert Checkpoint(str(folder)).tokenizer.render_chat(MESSAGES) == "own file"
