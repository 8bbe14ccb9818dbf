"""Whole models in a real Triton. Their configs declare what FasterTransformer's and TensorRT-LLM's do."""

import json
import re
import shutil
import signal
from contextlib import closing
from pathlib import Path

import pytest

from infercore import LLM, ConfigError, EngineError, RequestError, SamplingParams
from tests.support.checkpoints import write_checkpoint
from tests.support.processes import serving, wait_until
from tests.support.triton import Triton

pytestmark = pytest.mark.slow

FAILS, WAITS, STRAYS = 0, 1, 2
BASIC = "input_ids input_lengths request_output_len"
FLOATS = {"FP32": "temperature? runtime_top_p? repetition_penalty?"}
FASTER = FLOATS | {
    "UINT32": f"{BASIC} runtime_top_k? end_id? beam_width",
    "UINT64": "random_seed?",
    "BOOL": "is_return_log_probs?",
    "INT32": "stop_words_list",
}
TENSORRT = FLOATS | {
    "INT32": f"{BASIC} runtime_top_k? end_id?",
    "UINT64": "seed?",
    "BOOL": "return_log_probs? streaming?",
}
EXCLUDING = 'parameters { key: "exclude_input_in_output" value { string_value: "True" } }'
DECOUPLED = "model_transaction_policy { decoupled: true }"
MODELS = {
    "faster": (FASTER, ""),
    "faster_streaming": (FASTER, DECOUPLED),
    "tensorrt": (TENSORRT | {"BOOL": "return_log_probs? streaming? exclude_input_in_output?"}, ""),
    "tensorrt_excluding": (TENSORRT, EXCLUDING),
    "tensorrt_streaming": (TENSORRT, DECOUPLED),
    "bare": ({"INT64": BASIC}, ""),
    "needy": ({"INT32": f"{BASIC} image"}, ""),
}
FULL = [name for name in MODELS if name.startswith(("faster", "tensorrt"))]
STREAMING = [name for name in MODELS if name.endswith("streaming")]


def write_model(folder, inputs, extra):
    """A name that ends with ? is optional."""
    lines = ['backend: "python"', "max_batch_size: 4", "instance_group { kind: KIND_CPU }", extra]
    for kind, names in inputs.items():
        for name in names.split():
            dims = {"input_ids": [-1], "stop_words_list": [2, -1]}.get(name, [1])
            optional = json.dumps(name.endswith("?"))
            lines.append(
                f'input {{ name: "{name.rstrip("?")}" data_type: TYPE_{kind} dims: {dims} optional: {optional} }}'
            )
    (ids,) = (kind for kind, names in inputs.items() if "input_ids" in names)
    for name, kind, rank in (("output_ids", ids, 2), ("sequence_length", ids, 1), ("output_log_probs", "FP32", 2)):
        lines.append(f'output {{ name: "{name}" data_type: TYPE_{kind} dims: {[-1] * rank} }}')
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text("\n".join(lines))
    shutil.copy(Path(__file__).with_name("counting_model.py"), folder / "1" / "model.py")


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    for name, (inputs, extra) in MODELS.items():
        write_model(repository / name, inputs, extra)
    with Triton(repository) as server:
        yield server


@pytest.fixture
def load(triton, tiny_llama):
    return lambda name, **options: LLM(
        tiny_llama, engine="triton", engine_options={"url": triton.url, "model": name}, **options
    )


def last_inputs(triton, count=1):
    return [json.loads(line) for line in re.findall(r"inputs (\{.*?\})", triton.log.read_text())[-count:]]


@pytest.mark.parametrize("name", FULL)
def test_every_spelling_gives_the_same_answers(load, name):
    with load(name) as llm:
        short, ended, at_once = llm.generate([[9, 40], [9, 253], [9, 256]], SamplingParams(max_tokens=5, logprobs=0))
    assert (short.tokens, short.finish_reason) == ((41, 42, 43, 44, 45), "length")
    assert [each.logprob for each in short.logprobs] == pytest.approx([-0.41, -0.42, -0.43, -0.44, -0.45])
    assert (ended.tokens, ended.finish_reason, at_once.tokens) == ((254, 255, 256), "stop", ())


def test_only_declared_inputs_are_sent_and_in_the_declared_types(load, triton):
    with load("bare") as llm:
        assert llm.generate([9, 40], SamplingParams(max_tokens=2))[0].tokens == (41, 42)
    assert last_inputs(triton) == [{"input_ids": [9, 40], "input_lengths": [2], "request_output_len": [2]}]
    with load("faster") as llm:
        llm.generate([9], SamplingParams(max_tokens=1, temperature=0.5, top_k=7, top_p=0.25, seed=-1, ignore_eos=True))
        (sampled,) = last_inputs(triton)
        llm.generate([9], SamplingParams(max_tokens=1, temperature=0))
        (greedy,) = last_inputs(triton)
        llm.generate([9], SamplingParams(max_tokens=1, seed=1, n=3))
        assert len({each["random_seed"][0] for each in last_inputs(triton, 3)}) == 3
    own = {"temperature": [0.5], "runtime_top_k": [7], "runtime_top_p": [0.25], "random_seed": [2**64 - 1]}
    assert sampled.items() >= (own | {"end_id": [2**32 - 1], "beam_width": [1], "stop_words_list": [0, -1]}).items()
    assert "repetition_penalty" not in sampled
    assert (greedy["runtime_top_k"], greedy["temperature"], greedy["end_id"]) == ([1], [1], [257])


@pytest.mark.parametrize(
    ("name", "params", "refused"),
    [
        ("bare", {"temperature": 0.5}, "temperature"),
        ("bare", {"ignore_eos": True}, "ignore_eos"),
        ("bare", {"logprobs": 0}, "logprobs"),
        ("faster", {"min_p": 0.1}, "min_p"),
        ("faster", {"logprobs": 2}, "top_logprobs"),
        ("tensorrt", {"prompt_logprobs": 0}, "prompt_logprobs"),
    ],
)
def test_an_option_that_the_model_cannot_honour_is_refused_by_name(load, name, params, refused):
    with load(name) as llm, pytest.raises(RequestError, match=f"cannot honour {refused}\\."):
        llm.generate([9], SamplingParams(max_tokens=1, **params))


@pytest.mark.parametrize("name", STREAMING)
def test_a_stream_begins_before_its_answer_ends_holds_up_no_other_and_can_be_cancelled(load, triton, name):
    prompt = [WAITS, 50 + STREAMING.index(name)]
    with load(name) as llm:
        with closing(llm.stream(prompt, SamplingParams(max_tokens=9))) as stream:
            assert next(stream).tokens == (prompt[-1] + 1,)
            assert llm.generate([9, 40], SamplingParams(max_tokens=2))[0].tokens == (41, 42)
        triton.logged(re.escape(f"cancelled {prompt}"))


@pytest.mark.parametrize("name", ["faster", "tensorrt_streaming"])
def test_a_failure_is_that_requests_alone(load, name):
    with load(name, max_sequences=2) as llm:
        for prompt, message in (([FAILS], "The prompt is unlucky"), ([STRAYS], "the token 9999")):
            with pytest.raises(EngineError, match=message):
                llm.generate(prompt, SamplingParams(max_tokens=2))
        results = llm.generate([[9, i] for i in range(20)], SamplingParams(max_tokens=1))
    assert [result.tokens for result in results] == [(i + 1,) for i in range(20)]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("needy", {}, "needs the input 'image'"),
        ("faster", {"split": [2, 2]}, "cannot be split"),
        ("faster", {"quantize": "int8"}, "a precision of its own"),
    ],
)
def test_what_a_whole_model_cannot_do_is_refused_at_the_start(load, name, options, message):
    with pytest.raises(ConfigError, match=message):
        load(name, **options)


def test_every_end_id_stops_the_server(triton, tmp_path):
    model = write_checkpoint(tmp_path, eos_token_id=[5, 257])
    with LLM(model, engine="triton", engine_options={"url": triton.url, "model": "faster"}) as llm:
        assert llm.generate([9, 255], SamplingParams(max_tokens=4))[0].tokens == (256,)
    assert last_inputs(triton)[0]["stop_words_list"] == [5, 257, 1, 2]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda number: number.name)
def test_a_server_that_is_away_gives_a_503_and_then_recovers(tiny_llama, tmp_path, number):
    write_model(tmp_path / "only", TENSORRT, DECOUPLED)
    body = {"prompt": [9, 63], "max_tokens": 3}
    with Triton(tmp_path) as triton, serving(*triton.options, "--model", tiny_llama) as server:
        triton.signal(number, with_models=number == signal.SIGKILL)
        wait_until(lambda: not server.http.post("/v1/completions", json=body).is_success)
        response = server.http.post("/v1/completions", json=body)
        assert (response.status_code, response.json()["error"]["code"]) == (503, "unavailable")
        assert server.http.post("/v1/completions", json=body | {"stream": True}).status_code == 503
        assert "failed:" not in server.log.read_text()
        triton.kill()
        triton.start()
        wait_until(lambda: server.http.get("/health").is_success)
        assert server.http.post("/v1/completions", json=body | {"stop": "c"}).json()["choices"][0]["text"] == "ab"
        assert server.cluster()["running"] == 0
