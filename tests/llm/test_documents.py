import pytest

from infercore import LLM, RequestError, SamplingParams
from tests.support.checkpoints import BOS
from tests.support.tools import write_with

CHAT = [
    {"role": "user", "content": "One"},
    {"role": "assistant", "content": "Two"},
    {"role": "user", "content": "Why?"},
]
DOCUMENTS = ["alpha", [65, 66], {"title": "Third", "text": "gamma"}]
BLOCK = "Document 1:\nalpha\n\nDocument 2:\nbc\n\nDocument 3: Third\ngamma\n\n"


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, engine="onnx", dtype="float32", threads=1, max_context=200) as model:
        yield model


def prompt_of(llm, prompt, **controls):
    return llm.detokenize(llm.tokenize(prompt, SamplingParams(**{"max_tokens": 1} | controls)))


def test_by_default_they_come_before_the_prompt_or_the_last_question(llm):
    assert prompt_of(llm, "Why?", documents=DOCUMENTS) == f"<s>{BLOCK}Why?"
    assert prompt_of(llm, CHAT, documents=DOCUMENTS) == f"<s>[user]One[assistant]Two[user]{BLOCK}Why?[assistant]"


def test_a_template_with_a_place_for_them_gets_them(tmp_path):
    template = "{% for d in documents or [] %}({{ d.doc_id }} {{ d.title }} {{ d.text }}){% endfor %}"
    template += "{% for m in messages %}{{ m.content }}{% endfor %}"
    with LLM(write_with(tmp_path, template), engine="onnx", threads=1) as own:
        prompt = prompt_of(own, CHAT, documents=DOCUMENTS)
    assert prompt == "(1 Document 1 alpha)(2 Document 2 bc)(3 Third gamma)OneTwoWhy?"


@pytest.mark.parametrize(
    ("max_tokens", "used"), [(0, 6), (15, 6), (16, 5), (135, 2), (166, 0), (195, 0), (10**6, 3), (None, 3)]
)
def test_those_that_do_not_fit_beside_the_answer_are_dropped_from_the_end(llm, max_tokens, used):
    documents = [str(i) * 16 for i in range(9)]  # each takes 30 tokens, and the prompt 5
    (result,) = llm.generate("Why?", SamplingParams(documents=documents, max_tokens=max_tokens))
    assert (result.documents_used, result.usage.prompt_tokens) == (used, 5 + 30 * used)


def test_one_that_is_too_large_to_encode_ends_the_list(llm):
    for prompt in ("Why?", CHAT):
        params = SamplingParams(documents=["a", "b" * 10**6, "c"], max_tokens=1)
        assert llm.generate([prompt], params)[0].documents_used == 1
    with pytest.raises(RequestError, match="301 tokens"):
        llm.generate("x" * 300, SamplingParams(documents=["a"]))


@pytest.mark.parametrize("add_bos", [True, False])
def test_a_score_is_of_the_prompt_alone_given_the_documents_which_may_be_cached(llm, add_bos):
    (whole,) = llm.score(f"{BLOCK}Why?", SamplingParams(add_bos=add_bos))
    params = SamplingParams(documents=DOCUMENTS, add_bos=add_bos)
    (score,) = llm.score("Why?", params)
    assert (score.tokens[0] == BOS, "".join(score.texts[add_bos:]), score.documents_used) == (add_bos, "Why?", 3)
    assert score.logprobs[1:] == pytest.approx(whole.logprobs[-3 - add_bos :], abs=1e-3)
    scoring = SamplingParams(documents=DOCUMENTS, add_bos=add_bos, max_tokens=0, prompt_logprobs=0)
    assert llm.generate("Why?", scoring)[0].usage.cached_tokens == len(BLOCK)


def test_a_suffix_is_put_between_the_models_own_markers_and_they_end_the_answer(tmp_path):
    with LLM(write_with(tmp_path, "", ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]), engine="onnx") as own:
        assert prompt_of(own, "a{x}", suffix="{b}") == "<s><fim_prefix>a{x}<fim_suffix>{b}<fim_middle>"
        params = SamplingParams(suffix="b", logit_bias={own.tokenize("<fim_prefix>")[1]: 100})
        (result,) = own.generate("", params)
        assert (result.text, result.finish_reason) == ("", "stop")
