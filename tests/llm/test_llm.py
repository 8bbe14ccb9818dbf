import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import infercore
from infercore import LLM, ModelError, SamplingParams, UnavailableError
from tests.support.processes import wait_until

SHORT = SamplingParams(max_tokens=12)


def load(**options):
    return LLM("dummy-stateful", engine="dummy", **options)


def test_every_kind_of_prompt_takes_the_same_path():
    messages, rendered = [{"role": "user", "content": "hi"}], "user: hi\nassistant:"
    with load() as llm:
        expected = llm.chat(messages, SHORT).text
        prompts = [rendered, list(rendered.encode()), np.array(list(rendered.encode())), messages]
        assert [result.text for result in llm.generate(prompts, SHORT)] == [expected] * 4
        assert [llm.generate(prompt, SHORT)[0].text for prompt in prompts] == [expected] * 4
        assert "".join(delta.text for delta in llm.stream(messages, SHORT)) == expected
        assert llm.generate([]) == []


def test_threads_can_share_one_model():
    with load() as llm, ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda prompt: llm.generate(prompt, SHORT)[0].text, "abcdefgh"))
        assert together == [result.text for result in llm.generate(list("abcdefgh"), SHORT)]


def test_leaving_a_stream_makes_room_for_the_next_request():
    with load(max_sequences=1, engine_options={"delay": "0.01"}) as llm:
        assert next(llm.stream("this would take most of an hour")).tokens
        assert llm.generate("hi", SamplingParams(max_tokens=1))[0].tokens


def test_closing_wakes_a_thread_that_is_waiting():
    with ThreadPoolExecutor(1) as pool, load(engine_options={"delay": "0.01"}) as llm:
        deltas = llm.stream("hi")
        next(deltas)
        rest = pool.submit(list, deltas)
    with pytest.raises(UnavailableError):
        rest.result()


def test_no_thread_outlives_a_model_or_a_failed_load():
    before = set(threading.enumerate())
    with load(split=[4, 4]) as llm:
        llm.generate("hi", SHORT)
    with pytest.raises(ModelError, match="dummy, dummy-stateful"):
        LLM("typo", engine="dummy")
    assert wait_until(lambda: set(threading.enumerate()) <= before)


def test_every_public_name_exists():
    assert [getattr(infercore, name) for name in infercore.__all__]
    assert not hasattr(infercore, "Scheduler")
