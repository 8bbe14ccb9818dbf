from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from infercore import LLM, AsyncLLM, LogitProcessor, RequestError, SamplingParams, hookimpl
from infercore.plugins import Registry
from tests.support.checkpoints import BOS, EOS, edit_json, write_checkpoint
from tests.support.engines import Stateful


@pytest.fixture(scope="module")
def llm(tiny_llama):
    class Plugin:
        @hookimpl
        def infercore_logit_processors(self):
            return [LogitProcessor("count", count, check=int), LogitProcessor("spy", spy)]

    def count(logits, tokens, prompt_length, first):
        logits[first + len(tokens) - prompt_length] += 1000
        return logits

    def spy(logits, *_):
        seen.append(logits.copy())
        return logits

    seen, registry = [], Registry.installed()
    registry.register(Plugin())
    with LLM(tiny_llama, engine="onnx", dtype="float32", threads=1, registry=registry) as model:
        model.seen = seen
        yield model


def one(llm, prompt="abc", **controls):
    return llm.generate([prompt], SamplingParams(**{"max_tokens": 24, "ignore_eos": True} | controls))[0]


async def scripted(reply, **controls):
    async with Stateful(reply=reply) as llm:
        return (await llm.generate("Hi", SamplingParams(**{"max_tokens": 30} | controls)))[0]


def test_the_penalties_and_the_bias_follow_their_definitions(llm):
    controls = {"repetition_penalty": 1.3, "presence_penalty": -1.5, "frequency_penalty": 0.25, "logit_bias": {"5": 2}}
    result = one(llm, **controls, logit_processors={"spy": None}, logprobs=0)
    steered, history = llm.seen[-1], [*result.prompt_tokens, *result.tokens[:-1]]
    one(llm, history, logit_processors={"spy": None}, max_tokens=1)
    raw = llm.seen[-1]
    expected, counts = raw.copy(), Counter(result.tokens[:-1])
    for token in set(history):
        expected[token] = raw[token] / 1.3 if raw[token] > 0 else raw[token] * 1.3
        expected[token] -= (-1.5 + 0.25 * counts[token]) if counts[token] else 0
    expected[5] += 2
    assert max(counts.values()) > 1
    np.testing.assert_allclose(steered, expected, atol=1e-3)
    assert result.logprobs[-1].logprob == pytest.approx(raw[result.tokens[-1]] - np.log(np.exp(raw).sum()), abs=1e-3)


@pytest.mark.parametrize(
    ("prompt", "controls", "penalty"),
    [
        ("abcdX abcd", {}, 4),
        ("abcdX abcd", {"dry_range": 9}, 2),
        ("a:cdX a:cd", {}, 1),
        ("a:cdX a:cd", {"dry_sequence_breakers": []}, 4),
        ("abcdX abcd", {"dry_sequence_breakers": ["ab"]}, 1),
        ("abcdX abcd", {"dry_sequence_breakers": ["X"]}, 0),
        ("abcdX abcd", {"dry_sequence_breakers": [ord("a") - ord("!")]}, 2),
        ("a</s>cdX a</s>cd", {}, 1),
        ("abcdX abcd", {"dry_allowed_length": 5}, 0),
    ],
)
def test_dry_has_its_range_and_its_breakers(llm, prompt, controls, penalty):
    for multiplier in (0, 1):
        one(llm, prompt, max_tokens=1, logit_processors={"spy": 0}, dry_multiplier=multiplier, dry_base=2, **controls)
    expected = np.zeros(len(llm.seen[-1]))
    expected[ord("X") - ord("!")] = penalty
    np.testing.assert_allclose(llm.seen[-2] - llm.seen[-1], expected, atol=1e-3)


def test_a_plugins_processor_sees_the_history_and_may_refuse_its_options(llm):
    assert one(llm, max_tokens=4, logit_processors={"count": 7}).tokens == (7, 8, 9, 10)
    assert one(llm, max_tokens=2, logit_processors={"count": 7}, banned_token_ids=[7]).tokens[0] != 7
    with pytest.raises(RequestError, match="count refused its options"):
        one(llm, logit_processors={"count": []})
    with pytest.raises(RequestError, match="There are: count, spy"):
        one(llm, logit_processors={"other": 1})


def test_banned_tokens_never_come_and_banning_all_is_refused(llm):
    usual = set(one(llm).tokens)
    assert not usual & set(one(llm, banned_token_ids=list(usual), temperature=1, n=4).tokens)
    with pytest.raises(RequestError, match="No token is allowed"):
        one(llm, banned_token_ids=range(EOS + 1))


def test_a_stop_token_ends_the_answer_and_is_left_out(llm):
    tokens = one(llm).tokens
    result = one(llm, stop_token_ids=[tokens[5]])
    assert (result.tokens, result.finish_reason) == (tokens[: tokens.index(tokens[5])], "stop")


def test_a_steered_answer_is_the_same_in_a_batch_and_after_preemption():
    controls = [
        {"frequency_penalty": 1},
        {"dry_multiplier": 2},
        {"regex": "[a-m ]{60}"},
        {"bad_words": ["e", "ab"]},
        {},
    ]
    params = [SamplingParams(max_tokens=60, seed=seed, **each) for seed, each in enumerate(controls)]
    with LLM("dummy-stateful", engine="dummy") as roomy:
        alone = [roomy.generate("Hi", each)[0].text for each in params]
    with LLM("dummy-stateful", engine="dummy", engine_options={"kv_tokens": "130"}, split=[3, 5]) as tight:
        assert [result.text for result in tight.generate(["Hi"] * 5, params)] == alone
        assert tight._llm.status()["preemptions"] > 0


async def test_bad_words_are_kept_out_across_tokens():
    text = (await scripted("the cat, the car", bad_words=["cat", "he c"])).text
    assert text.startswith("the ")
    assert "cat" not in text
    assert "he c" not in text
    assert (await scripted("the car", bad_words=["cat"])).text == "the car"


async def test_min_tokens_outlasts_end_tokens_and_stop_strings():
    assert len((await scripted("ab", min_tokens=7)).tokens) == 8  # the script's next end
    assert (await scripted("a.b.c.d", min_tokens=4, stop=".")).text == "a.b.c"


@pytest.mark.parametrize("end", ["\n", "\r\n"])
async def test_line_ends_stop_an_answer(end):
    reply = f"one{end}two{end}{end}three"
    assert (await scripted(reply, stop_on_eol=True)).text == "one"
    assert (await scripted(reply, stop_on_double_eol=True)).text == f"one{end}two"


@pytest.mark.parametrize("prompt", ["a", [64], "<s>a", [BOS, 64]])
def test_add_bos_gives_exactly_one_or_adds_none(llm, prompt):
    with_it, without = (llm.tokenize(prompt, SamplingParams(add_bos=wish)) for wish in (True, False))
    assert (with_it, without) == ([BOS, 64], [BOS, 64] if len(prompt) > 1 else [64])


def test_scores_have_each_tokens_text_and_do_not_depend_on_the_batch_or_the_cache(llm):
    prompts = ["é!", "long " * 120, "long " * 60 + "tail"]
    alone = [llm.score(prompt)[0] for prompt in prompts]
    assert (alone[0].texts, alone[0].logprobs[0]) == (("<s>", "", "é", "!"), None)
    assert alone[0].total == pytest.approx(sum(alone[0].logprobs[1:]))
    for score, expected in zip(llm.score(prompts, SamplingParams(max_tokens=5, n=2)), alone, strict=True):
        assert llm.detokenize(score.tokens) == "".join(expected.texts)
        assert score.logprobs[1:] == pytest.approx(expected.logprobs[1:], abs=1e-3)


async def test_scoring_holds_the_logits_of_one_chunk_at_most():
    async with Stateful(prefill_chunk="16") as llm:
        forward, sizes = llm.engines[0].forward, []
        llm.engines[0].forward = lambda batch, wanted: sizes.append(len(wanted)) or forward(batch, wanted)
        (score,) = await llm.score("x" * 200)
    assert (len(score.logprobs), max(sizes)) == (200, 16)


def test_the_models_own_repetition_penalty_is_the_default(llm, tmp_path):
    edit_json(write_checkpoint(tmp_path) / "generation_config.json", repetition_penalty=5)
    with LLM(tmp_path, engine="onnx", dtype="float32", threads=1) as own:
        assert one(own).tokens == one(llm, repetition_penalty=5).tokens != one(llm).tokens
        assert one(own, repetition_penalty=1).tokens == one(llm).tokens


async def test_a_model_without_logits_refuses_what_needs_them_by_name():
    async with AsyncLLM(engine="dummy") as llm:
        for name, value in {"dry_multiplier": 1, "regex": "a", "min_tokens": 1}.items():
            with pytest.raises(RequestError, match=name):
                await llm.generate("Hi", replace(SamplingParams(), **{name: value}))
        assert (await llm.generate("Hi", SamplingParams(stop_token_ids=[4])))[0].tokens == (2, 3)
