import json
import signal

import pytest

from infercore import LLM, SamplingParams
from tests.support.processes import STATEFUL, error_of, infercore, running, wait_until

pytestmark = pytest.mark.slow

LINES = [{"id": f"é{i}", "prompt": f"Story {i}", "max_tokens": 30 - 2 * (i % 12)} for i in range(60)]
TEXT = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)


@pytest.fixture(scope="module")
def expected():
    with LLM("dummy-stateful", engine="dummy") as llm:
        params = [SamplingParams(max_tokens=line["max_tokens"]) for line in LINES]
        results = llm.generate([line["prompt"] for line in LINES], params)
    return [(line["id"], result.text) for line, result in zip(LINES, results, strict=True)]


@pytest.fixture
def files(tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(TEXT, "utf-8")
    return source, target, ("run", *STATEFUL, "--input", source, "--output", target)


def records(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def answers(path):
    return [(record["id"], record["text"]) for record in records(path)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_is_answered_in_order(files, expected, encoding):
    source, target, command = files
    source.write_bytes(TEXT.replace("\n", "\r\n \r\n").rstrip().encode(encoding))
    done = infercore(*command)
    assert (done.returncode, done.stdout, answers(target)) == (0, "", expected)
    assert [record["line"] for record in records(target)] == list(range(1, 120, 2))
    assert "60/60" in done.stderr


def test_bad_lines_are_reported_by_number_and_the_rest_go_on(files):
    source, target, command = files
    chat = {"messages": [{"role": "user", "content": "Hi"}], "n": 2, "logprobs": True, "documents": ["A fact."]}
    lines = [
        b'{"prompt": "a", "echo": true, "logprobs": 0, "regex": "[xy]{2}"}',
        b'{"prompt": ',
        b'{"id": 7, "prompt": "a", "top_p": 9}',
        b'{"prompt": "\xe9"}',
        b'{"prompt": "%s"}' % (b"a" * 2**23),
        b'{"\\u001b[2J": 1, "prompt": "a"}',
        json.dumps({"custom_id": "last", "method": "POST", "url": "/v1/chat/completions", "body": chat}).encode(),
    ]
    source.write_bytes(b"\n".join(lines))
    done = infercore(*command, "--max-tokens", 3)
    first, *bad, last = records(target)
    assert done.returncode == 1
    assert [f"line {number}: " in done.stderr for number in range(1, 8)] == [False, *[True] * 5, False]
    assert "\x1b" not in done.stderr
    assert (bad[1]["id"], bad[1]["error"]["param"]) == (7, "top_p")
    assert (len(first["text"]), first["prompt_logprobs"]) == (2, [{"token": 97, "text": "a", "logprob": None}])
    assert (last["custom_id"], last["documents_used"]) == ("last", 1)
    assert [len(choice["logprobs"]) for choice in last["choices"]] == [3, 3]


@pytest.mark.parametrize("fault", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_resumes(files, expected, fault):
    _, target, command = files
    with running(*command, "--engine-option", "delay=0.003", "--max-sequences", 2) as first:
        wait_until(lambda: target.exists() and target.read_bytes().count(b"\n") > 1)
        first.process.send_signal(signal.SIGSTOP)  # or it could finish while the other starts
        assert "Another run" in error_of(infercore(*command))
        first.process.send_signal(fault)
        first.process.send_signal(signal.SIGCONT)
        assert first.process.wait() == (130 if fault == signal.SIGINT else -fault)
    target.write_bytes(kept := target.read_bytes()[:-9])  # as if it had died while it wrote
    assert "results already" in infercore(*command).stderr
    assert target.read_bytes().startswith(kept[: kept.rindex(b"\n")])
    assert answers(target) == expected


def test_version_1_results_resume_and_no_other_file_is_touched(files, expected):
    source, target, command = files
    stored = '{"version": 1, "line": 1, "digest": "63847eff46bf0766", "settings": "f6a533ce", "text": "kept"}\n'
    for content, message in (
        ("My notes", "something other"),
        ('{"version": "2.1", "data": []}', "something other"),
        (stored.replace("f6a533ce", "0"), "other options"),
        (stored.replace("63847eff46bf0766", "0"), "another line 1"),
        (stored.replace('"version": 1', '"version": 2'), "version 2"),
    ):
        target.write_text(content, "utf-8")
        assert message in error_of(infercore(*command))
        assert target.read_text("utf-8") == content
    assert "not the input" in error_of(infercore(*command[:-1], source))
    target.write_text(stored, "utf-8")
    assert infercore(*command).returncode == 0
    assert [record["text"] for record in records(target)] == ["kept", *(text for _, text in expected[1:])]
