import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.processes import COMMAND, STATEFUL, error_of, infercore

SHORT = ["run", *STATEFUL, "--max-tokens", "12"]


def test_the_answer_goes_to_stdout_and_the_rest_to_stderr():
    done = infercore("run", "hello", "--engine", "dummy")
    assert (done.returncode, done.stdout) == (0, "dummy" * 9 + "\n")
    assert "dummy engine" in done.stderr
    assert "tokens/s" in done.stderr


@pytest.mark.slow
def test_the_engine_and_precision_are_chosen_and_named(tiny_llama):
    done = infercore("run", "hi", "--max-tokens", 2, "--device", "cpu", env={"INFERCORE_MODEL": str(tiny_llama)})
    assert done.returncode == 0
    assert re.search(r"(native|onnx) engine \(layers 0 to 3\): cpu[^,]*, int8", done.stderr)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_pipe_is_a_prompt(encoding):
    assert (
        infercore(*SHORT, stdin="hé\rho\r\nhi\r\n".encode(encoding)).stdout
        == infercore(*SHORT, "hé\nho\nhi").stdout
        != ""
    )


@pytest.mark.slow
class TestAPipeBesideAPrompt:
    @pytest.fixture(scope="class")
    @staticmethod
    def answers():
        alone, both = (infercore(*SHORT, prompt).stdout for prompt in ("Sum up.", "text\n\nSum up."))
        assert alone != both
        return {"alone": alone, "both": both}

    def start(self, *options, stdin=subprocess.PIPE):
        streams = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([*COMMAND, *SHORT, "Sum up.", *options], text=True, **streams)

    def test_both_are_used(self, answers):
        assert infercore(*SHORT, "Sum up.", stdin=b"text\n").stdout == answers["both"]
        assert infercore(*SHORT, "Sum up.", "--no-stdin", stdin=b"text\n").stdout == answers["alone"]

    def test_an_idle_one_is_left_out_with_a_warning(self, answers):
        with self.start() as process:
            assert process.stdout.read() == answers["alone"]
            assert "--stdin" in process.stderr.read()

    def test_a_slow_one_is_awaited_on_request(self, answers):
        with self.start("--stdin") as patient, self.start() as impatient:
            impatient.wait()
            assert patient.communicate("text")[0] == answers["both"]

    @pytest.mark.parametrize(("position", "expected"), [(0, "both"), (2, "alone")])
    def test_a_file_is_used_unless_a_loop_is_reading_it(self, answers, tmp_path, position, expected):
        (tmp_path / "input").write_text("text")
        with (tmp_path / "input").open("rb", buffering=0) as file:
            file.seek(position)
            assert self.start(stdin=file).communicate()[0] == answers[expected]


@pytest.mark.parametrize("stop", ["not here", '["nowhere", "not here"]'])
def test_a_variable_holds_one_value_or_a_list(stop):
    env = {"INFERCORE_STOP": stop, "INFERCORE_ENGINE_OPTION": "reply=not now, not here"}
    assert infercore("run", *STATEFUL, "hi", env=env).stdout == "not now, \n"


def test_raw_skips_the_template():
    rendered = "system: Be brief.\nuser: hi\nassistant:"
    assert infercore(*SHORT, "--raw", rendered).stdout == infercore(*SHORT, "--system", "Be brief.", "hi").stdout != ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*STATEFUL, ""], "empty"),
        ([*STATEFUL, "hi", "--top-p", "2"], "top_p"),
        ([*STATEFUL, "hi", "--engine-option", "delay"], "KEY=VALUE"),
        ([*STATEFUL, "hi", "--engine-option", "dealy=1"], "dealy"),
        ([*STATEFUL, "hi", "--memory", "lots"], "4GiB"),
        (["hi", "--engine", "typo"], "typo"),
        (["hi", "--model", "./missing"], "not a folder"),
        (["hi", "--model", "not/a/name"], "not a folder"),
    ],
)
def test_a_mistake_gives_one_message(arguments, message):
    assert message in error_of(infercore("run", *arguments))


def test_too_little_memory_gives_one_message(tiny_llama):
    assert "--memory allows 100.0 KiB" in error_of(infercore("run", "hi", "--model", tiny_llama, "--memory", "100KiB"))


def test_a_truncated_file_gives_one_message(tmp_path):
    os.truncate(write_checkpoint(tmp_path) / "model.safetensors", 100_000)
    assert "truncated" in error_of(infercore("run", "hi", "--model", tmp_path))


def test_a_base_model_points_to_raw(tmp_path):
    edit_json(write_checkpoint(tmp_path) / "tokenizer_config.json", chat_template=None)
    assert "--raw" in error_of(infercore("run", "hi", "--model", tmp_path))


def test_help_imports_nothing_slow():
    log = infercore("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "rich.console", "starlette", "huggingface_hub", "asyncio"}


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
class TestInATerminal:
    @pytest.fixture
    def start(self):
        ours, theirs = os.openpty()
        processes = []

        def until(ending):
            seen = b""
            while not seen.endswith(ending.encode()):
                byte = os.read(ours, 1)
                assert byte, seen
                seen += byte
            return seen.decode()

        def start(*arguments):
            streams = {"stdin": theirs, "stdout": theirs, "stderr": subprocess.DEVNULL}
            processes.append(subprocess.Popen([*COMMAND, *arguments], env=os.environ | {"TERM": "dumb"}, **streams))
            os.close(theirs)  # so that a read fails, and does not hang, if the process dies
            return processes[0], lambda keys: os.write(ours, keys.encode()), until

        yield start
        processes[0].kill()
        processes[0].wait()
        os.close(ours)

    def test_a_chat_remembers_until_it_is_cleared(self, start):
        process, press, until = start(*SHORT)
        until(">>> ")
        answers = []
        for line in ("hi", "hi", "/clear", "hi"):
            press(f"{line}\n")
            answers.append(until(">>> ").split("\r\n")[1])
        press("\x04")
        assert process.wait() == 0
        remembered = infercore(*SHORT, "--raw", f"user: hi\nassistant: {answers[0]}\nuser: hi\nassistant:").stdout
        assert answers[1] + "\n" == remembered
        assert answers[3] == answers[0]

    def test_ctrl_c_stops_the_answer_and_not_the_chat(self, start):
        process, press, until = start("run", *STATEFUL, "--engine-option", "delay=0.002")
        for _ in range(2):
            until(">>> ")
            press("HI\n")
            until("e")
            process.send_signal(signal.SIGINT)
        until(">>> ")
        press("\x04")
        assert process.wait() == 0

    def test_a_model_cannot_control_the_terminal(self, start):
        _, _, until = start("run", "hi", *STATEFUL, "--engine-option", "reply=\x1b[2J!")
        assert until("!") == "\\x1b[2J!"
