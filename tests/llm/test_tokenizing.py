import pytest

from infercore import LLM, ConfigError, RequestError, SamplingParams
from infercore.tokenization.bytewise import ByteTokenizer
from tests.support.checkpoints import edit_json, write_checkpoint

MESSAGES, NOTHING = [{"role": "user", "content": "é"}], SamplingParams(max_tokens=0)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_base_model_says_that_it_has_no_template_and_takes_one(tmp_path, encoding):
    edit_json(write_checkpoint(tmp_path) / "tokenizer_config.json", chat_template=None)
    with LLM(tmp_path) as llm, pytest.raises(RequestError, match=r"/v1/completions.*--chat-template"):
        llm.chat(MESSAGES)
    (template := tmp_path / "my template.jinja").write_text("{{ bos_token }}Q: {{ messages[0].content }}", encoding)
    with LLM(tmp_path, chat_template=template) as llm:
        assert llm.chat(MESSAGES, NOTHING).prompt_tokens == llm.generate("Q: é", NOTHING)[0].prompt_tokens


def test_a_checkpoint_with_no_tokenizer_takes_another_folders_or_bytes(tmp_path, tiny_llama, monkeypatch):
    (write_checkpoint(tmp_path / "bare model") / "tokenizer.json").unlink()
    monkeypatch.setenv("HOME", str(tmp_path))
    with LLM(tiny_llama) as whole, LLM("~/bare model", tokenizer=tiny_llama) as borrowing:
        assert borrowing.chat(MESSAGES, SamplingParams(max_tokens=5)) == whole.chat(
            MESSAGES, SamplingParams(max_tokens=5)
        )
    with LLM("~/bare model", tokenizer="bytes") as llm:
        assert llm.chat(MESSAGES, NOTHING).prompt_tokens == (256, *"user\né".encode(), 257, 10, 256, *b"assistant\n")


@pytest.mark.parametrize(
    "content", [None, b"", b"\xff\x00\xfe", b"x" * (2**20 + 1)], ids=["missing", "empty", "binary", "huge"]
)
def test_a_template_that_cannot_be_read_is_refused_at_the_start(tmp_path, tiny_llama, content):
    if content is not None:
        (tmp_path / "template").write_bytes(content)
    with pytest.raises(ConfigError, match="chat template"):
        LLM(tiny_llama, chat_template=tmp_path / "template")


async def test_byte_markers_may_take_the_place_of_control_characters_or_be_absent():
    tokenizer = ByteTokenizer("bytes:im_start=2,im_end=3", 256)
    assert (await tokenizer.encode("<|im_start|>a<|im_end|>"), tokenizer.eos_token_ids) == ([2, 97, 3], {3})
    assert (await tokenizer.decode([2, 0xC3, 0xA9, 3]), await tokenizer.token_bytes(3)) == ("é", b"<|im_end|>")
    assert ByteTokenizer("bytes:im_end=0", 256).eos_token_ids == {0}
    with pytest.raises(RequestError, match="no chat template"):
        ByteTokenizer("bytes", 256).render_chat(MESSAGES)
