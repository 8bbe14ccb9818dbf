import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from infercore import LLM, ConfigError, RequestError, SamplingParams
from infercore.models import Checkpoint
from infercore.models.vocabulary import read_tokenizer
from infercore.tokenization.template import ChatTemplate
from tests.support.checkpoints import BOS, EOS, edit_json, write_checkpoint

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


def test_a_processors_template_is_the_last_resort(tmp_path):
    edit_json(write_checkpoint(tmp_path) / "chat_template.json", chat_template="the processor's")
    assert Checkpoint(str(tmp_path)).tokenizer.render_chat([]) == "<s>[assistant]"
    edit_json(tmp_path / "tokenizer_config.json", chat_template=None)
    assert Checkpoint(str(tmp_path)).tokenizer.render_chat([]) == "the processor's"


@pytest.mark.parametrize("tokenizer", [None, "bytes"])
@pytest.mark.parametrize(
    ("source", "fault"),
    [("\n{% if %}", " on line 2"), ("\n\n{{ 1 | typo }}", " on line 3.*typo"), ("{% break %}", ".*break")],
)
def test_a_users_broken_template_fails_the_start(tiny_llama, tmp_path, tokenizer, source, fault):
    (tmp_path / "mine.jinja").write_text(source)
    with pytest.raises(ConfigError, match=rf"mine\.jinja has an error{fault}"):
        LLM(tiny_llama, chat_template=tmp_path / "mine.jinja", tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("content", "reason"),
    [(b"\n{% if %}", "an error on line 2"), (b"", "no chat template"), (b"\xc3", "no chat template")],
)
def test_a_checkpoints_broken_template_stops_only_chats(tmp_path, caplog, content, reason):
    (write_checkpoint(tmp_path) / "chat_template.jinja").write_bytes(content)
    with LLM(tmp_path) as llm:
        assert "Only plain prompts work" in caplog.text
        assert len(llm.generate("hi", SamplingParams(max_tokens=2, ignore_eos=True))[0].tokens) == 2
        with pytest.raises(RequestError, match=f"{reason}.*--chat-template"):
            llm.generate([MESSAGES])


@pytest.mark.parametrize(
    ("ending", "further"),
    [
        ("<end>\n", {258}),
        ("\n<end>", {258}),
        ("<end></s>", set()),
        ("<plain>", set()),
        ("Next: <end>", set()),
        ("", set()),
    ],
)
def test_the_special_token_that_ends_the_templates_turn_ends_an_answer(tmp_path, ending, further):
    tokenizer = Tokenizer.from_file(path := str(write_checkpoint(tmp_path, vocab_size=260) / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken("<end>", special=True), "<plain>"])
    tokenizer.save(path)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}" + ending + "{% endfor %}"
    assert read_tokenizer(tmp_path, [], 260, template).eos_token_ids == {EOS} | further
    edit_json(tmp_path / "tokenizer_config.json", chat_template=template)
    assert Checkpoint(str(tmp_path)).tokenizer.eos_token_ids == {EOS} | further


@pytest.mark.parametrize(
    "decoder",
    [decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]), decoders.ByteLevel()],
    ids=["like Gemma's", "byte level"],
)
async def test_an_added_token_has_the_bytes_that_decoding_gives(tmp_path, decoder):
    tokenizer = Tokenizer(models.BPE({"a": 0}, []))
    tokenizer.decoder = decoder
    tokenizer.add_tokens([*(added := ["▁▁▁", "\n\n", "<0x41>", "Ġa", "é a"]), AddedToken("<end▁here>", special=True)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    ours = read_tokenizer(tmp_path, [], 10)
    for token in range(1 + len(added)):
        assert await ours.token_bytes(token) == (await ours.decode([token])).encode()
    assert await ours.token_bytes(1 + len(added)) == "<end▁here>".encode()


@pytest.mark.parametrize(
    "choice", ["{% if not ns.done %}STEP{% endif %}", "{% if ns.done %}{% elif i >= 0 %}STEP{% endif %}"]
)
def test_a_search_with_a_flag_ends_when_the_flag_is_set(choice):
    class Counting:
        passes = 0

        def __bool__(self):
            self.passes += 1
            return True

    step = "{{ i }}{% if i == 2 %}{% set ns.done = flag %}{% endif %}"
    source = (
        "{% set ns = namespace(done=false) %}{% for i in range(999) %}" + choice.replace("STEP", step) + "{% endfor %}"
    )
    assert (ChatTemplate(source).render([], {"flag": (flag := Counting())}), flag.passes) == ("012", 1)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{% if not loop.first %}{{ i }}{% endif %}", "12"),
        ("{% if i.real %}{{ i }}{% endif %}", "12"),
        ("{% if ns.done %}{{ i }}{% endif %}{% set ns.done = true %}", "12"),
        ("{% if ns.done %}{{ i }}{% else %}{% set ns.done = true %}{% endif %}", "12"),
    ],
)
def test_a_loop_that_may_do_more_goes_on(body, expected):
    source = "{% set ns = namespace(done=false) %}{% for i in range(3) %}" + body + "{% endfor %}"
    assert ChatTemplate(source).render([]) == expected


@pytest.mark.parametrize(("stated", "words"), [(None, "'The|Ġend"), (False, "'T|he|Ġend")])
async def test_mistrals_vocabulary_cuts_words_as_tekken_does(tmp_path, stated, words):
    texts = [f"<{index}>" for index in range(1000)] + ["\u0100", "'The", "'T", "he", "Ġend"]
    texts[3:5] = "[INST]", "[/INST]"
    tokenizer = Tokenizer(models.WordLevel({text: index for index, text in enumerate(texts)}, "<0>"))
    like_llama = pre_tokenizers.Split(Regex(r"(?i:'s|'t|'re)| ?\p{L}+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([like_llama, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "tokenizer_config.json", fix_mistral_regex=stated)
    ids = await read_tokenizer(tmp_path, [], len(texts)).encode("'The end")
    assert "|".join(texts[token] for token in ids) == words
