"""The exported py-model in a real Triton, called with the tensors that FauxPilot's proxy sends."""

from contextlib import contextmanager
from itertools import accumulate

import numpy as np
import pytest
from tritonclient import grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from infercore import LLM, SamplingParams, TokenLogprob
from infercore.testing.reference import reference_logits
from tests.support.triton import Triton, export

pytestmark = pytest.mark.slow

PROMPT, NEVER = [10, 20, 30, 40], 50256
SCALARS = {
    "request_output_len": 12,
    "runtime_top_k": 1,
    "runtime_top_p": 1.0,
    "beam_search_diversity_rate": 0.0,
    "random_seed": 0,
    "temperature": 1.0,
    "len_penalty": 1.0,
    "repetition_penalty": 0.0,
    "is_return_log_probs": True,
    "beam_width": 1,
    "start_id": NEVER,
    "end_id": NEVER,
}


@pytest.fixture(scope="module")
def triton(tiny_llama, tmp_path_factory):
    with Triton(export(tmp_path_factory.mktemp("models"), "--model", tiny_llama, "--contract", "fauxpilot")) as server:
        yield server


@pytest.fixture(scope="module")
def call(triton):
    with caller(triton) as infer:
        yield infer


@contextmanager
def caller(triton):
    """Gives a function that returns the new tokens of each row's beams, with the whole result."""

    def infer(prompts=(PROMPT,), stop=(), bad=(), **changes):
        count, width = len(prompts), max(map(len, prompts))
        arrays = {
            "input_ids": np.array([prompt + [7] * (width - len(prompt)) for prompt in prompts], np.int32),
            "input_lengths": np.array([[len(prompt)] for prompt in prompts], np.int32),
            "stop_words_list": np.array([word_list(stop)] * count, np.int32),
            "bad_words_list": np.array([word_list(bad)] * count, np.int32),
        }
        for name, default in SCALARS.items():
            dtype = {int: np.int32, float: np.float32, bool: np.bool_}[type(default)]
            arrays[name] = np.broadcast_to(changes.pop(name, default), count).astype(dtype)[:, None]
        inputs = [
            grpc.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            for name, array in (arrays | changes).items()
        ]
        result = client.infer("py-model", inputs)
        rows = zip(prompts, result.as_numpy("output_ids"), result.as_numpy("sequence_length"), strict=True)
        texts = [(prompt, ids[rank, :end].tolist()) for prompt, ids, ends in rows for rank, end in enumerate(ends)]
        assert all(text[: len(prompt)] == prompt for prompt, text in texts)
        return [text[len(prompt) :] for prompt, text in texts], result

    with grpc.InferenceServerClient(triton.url) as client:
        yield infer


def word_list(words):
    ids = [token for word in words for token in word] or [0]
    return [ids, [*accumulate(map(len, words)), *[-1] * (len(ids) - len(words))]]


def greedy(model, prompt=PROMPT, count=12, steer=lambda logits, text: None):
    text = list(prompt)
    for _ in range(count):
        steer(logits := reference_logits(model, text)[-1], text)
        text.append(int(logits.argmax()))
    return text[len(prompt) :]


def test_a_padded_batch_of_four_gives_each_prompt_its_own_answer_and_log_probabilities(call, tiny_llama):
    prompts, counts = [PROMPT, [5], list(range(100, 140)), [9, 8]], [12, 3, 7, 0]
    answers, result = call(prompts, request_output_len=counts)
    assert answers == [greedy(tiny_llama, prompt, count) for prompt, count in zip(prompts, counts, strict=True)]
    for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        rows = reference_logits(tiny_llama, prompt + answer)[len(prompt) - 1 : -1]
        exact = [TokenLogprob.from_logits(row, token).logprob for row, token in zip(rows, answer, strict=True)]
        assert result.as_numpy("output_log_probs")[index, 0, : len(answer)].tolist() == pytest.approx(exact, abs=1e-3)
        assert result.as_numpy("cum_log_probs")[index, 0] == pytest.approx(sum(exact), abs=1e-3)


def test_a_stop_word_ends_the_answer_with_it_and_the_end_id_without(call, tiny_llama):
    plain = greedy(tiny_llama)
    place = max(plain.index(token) for token in plain[:8])
    assert place > 1
    assert call(stop=[[1, 2, 3], PROMPT[-1:] + plain[:1], plain[place - 1 : place + 1]])[0] == [plain[: place + 1]]
    assert call(end_id=plain[place])[0] == [plain[:place]]


def test_bad_words_are_never_finished(call, tiny_llama):
    plain = greedy(tiny_llama)

    def steer(logits, text):
        logits[plain[2]] -= 1e9 * (text[-1] == plain[1])

    assert call(bad=[plain[1:3]])[0] == [greedy(tiny_llama, steer=steer)] != [plain]
    assert plain[0] not in call(bad=[plain[:1]])[0][0]


def test_the_repetition_penalty_applies_to_the_prompt_and_the_answer(call, tiny_llama):
    def steer(logits, text):
        for token in set(text):
            logits[token] *= 1 / 3 if logits[token] > 0 else 3

    prompt = PROMPT + greedy(tiny_llama)
    steered = greedy(tiny_llama, prompt, 40, steer)
    assert (
        call([prompt], request_output_len=40, repetition_penalty=3)[0] == [steered] != [greedy(tiny_llama, prompt, 40)]
    )


def test_a_seed_gives_the_answer_that_infercore_gives(call, tiny_llama):
    answers, _ = call([PROMPT] * 3, runtime_top_k=0, runtime_top_p=0.9, temperature=0.8, random_seed=[1, 2, 1])
    with LLM(tiny_llama, engine="onnx", dtype="float32") as llm:
        (result,) = llm.generate(
            PROMPT, SamplingParams(max_tokens=12, temperature=0.8, top_p=0.9, seed=1, ignore_eos=True)
        )
    assert answers[0] == answers[2] == list(result.tokens) != answers[1]


@pytest.mark.parametrize(("length_penalty", "diversity_rate"), [(1.0, 0.0), (0.0, 0.0), (1.0, 1.5)])
def test_beams_are_those_that_infercore_finds(call, tiny_llama, length_penalty, diversity_rate):
    prompts, end = [PROMPT, [5, 6]], greedy(tiny_llama)[4]
    own = {"length_penalty": length_penalty, "diversity_rate": diversity_rate, "ignore_eos": True}
    with LLM(tiny_llama, engine="onnx", dtype="float32") as llm:
        found = llm.generate(prompts, SamplingParams(beam_width=3, n=3, max_tokens=12, stop_token_ids=[end], **own))
    tensors = {"len_penalty": length_penalty, "beam_search_diversity_rate": -diversity_rate}
    answers, _ = call(prompts, beam_width=3, end_id=end, **tensors)
    assert answers == [list(choice.tokens) for result in found for choice in result.choices]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"beam_width": 17}, "beam_width must be one number from 0 to 16"),
        ({"prompts": [PROMPT] * 2, "beam_width": [1, 2]}, "beam_width must be the same"),
        ({"request_output_len": 2045}, "asks for 2045, but the context is 2048"),
        ({"prompts": [[258]]}, "input_ids must be from 0 to 257"),
        ({"input_lengths": np.array([[5]], np.int32)}, "input_lengths must be one number from 1 to 4"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"repetition_penalty": -1}, "repetition_penalty must be"),
        ({"stop_words_list": np.array([[[1], [2]]], np.int32)}, "stop_words_list needs"),
        ({"bad": [[token] for token in range(258)]}, "bans every token"),
    ],
)
def test_a_bad_request_is_refused_by_name_and_the_next_one_works(call, tiny_llama, changes, message):
    with pytest.raises(InferenceServerException, match=message):
        call(**changes)
    assert call()[0] == [greedy(tiny_llama)]


def test_codegens_ids_for_white_space_are_spelt_out_for_gpt2(tmp_path):
    model, four_spaces, two_tabs = "distilbert/distilgpt2", 50284, 50294
    sent, spelt = [4299, 198, four_spaces, 87, two_tabs, 88], [4299, 198, 220, 220, 220, 220, 87, 197, 197, 88]
    with LLM(model, engine="onnx", dtype="float32") as llm:
        (expected,) = llm.generate(spelt, SamplingParams(max_tokens=6, ignore_eos=True))
    with Triton(export(tmp_path, "--model", model, "--contract", "fauxpilot")) as triton, caller(triton) as call:
        assert call([sent], request_output_len=6, end_id=-1)[0] == [list(expected.tokens)]


def test_the_triton_engine_drives_it_as_a_whole_model(triton, tiny_llama):
    params = SamplingParams(max_tokens=20, temperature=0.7, top_k=30, seed=3, logprobs=0, ignore_eos=True)
    with LLM(tiny_llama, engine="onnx", dtype="float32") as llm:
        expected = llm.generate(["Hello", "Goodbye"], params)
    with LLM(tiny_llama, engine="triton", engine_options={"url": triton.url}) as llm:
        for result, own in zip(llm.generate(["Hello", "Goodbye"], params), expected, strict=True):
            assert (result.text, result.finish_reason) == (own.text, "length")
            assert [each.logprob for each in result.logprobs] == pytest.approx(
                [e.logprob for e in own.logprobs], abs=1e-3
            )
