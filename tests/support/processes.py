"""The real command, in a process of its own."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

COMMAND = [sys.executable, "-m", "infercore"]
STATEFUL = ["--engine", "dummy", "--model", "dummy-stateful"]


def _command(arguments, host):
    """A `host` is one from tests.support.network."""
    return [*(host.prefix if host else ()), *COMMAND, *map(str, arguments)]


def infercore(*arguments, stdin=b"", env=None, host=None):
    done = subprocess.run(
        _command(arguments, host), input=stdin, capture_output=True, env=os.environ | (env or {}), check=False
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def error_of(done):
    """The one message of a command that failed cleanly."""
    assert done.returncode != 0
    assert done.stdout == ""
    assert "Traceback" not in done.stderr
    (message,) = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
    return message


def wait_until(condition, timeout=120, pause=0.01):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(pause)
    return result


@dataclass
class Running:
    process: subprocess.Popen
    log: Path

    def logged(self, pattern, timeout=280):
        """Wait until the log has a match, and return it."""

        def match():
            has_ended = self.process.poll() is not None
            found = re.search(pattern, text := self.log.read_text())
            assert found or not has_ended, text
            return found

        return wait_until(match, timeout)


@dataclass
class Server(Running):
    url: str
    http: httpx.Client

    def cluster(self):
        return self.http.get("/cluster").json()


@contextmanager
def running(*arguments, env=None, host=None):
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as output:
        process = subprocess.Popen(_command(arguments, host), stderr=output, env=os.environ | (env or {}))
        try:
            yield Running(process, log)
            assert "Traceback" not in log.read_text()
        finally:
            process.kill()
            process.wait()
            print(f"--- {' '.join(map(str, arguments))}\n{log.read_text()[-20_000:]}")  # shown if the test fails


@contextmanager
def serving(*arguments, ready=True, env=None, host=None):
    with running("serve", "--port", 0, *arguments, env=env, host=host) as server:
        url = server.logged(r"Serving on (http://[\d.:]+)\D" if ready else r"(http://[\d.:]+)[/\n]")[1]
        transport = host and host.transport_to(url)
        with httpx.Client(base_url=url, timeout=120, trust_env=False, transport=transport) as http:
            yield Server(server.process, server.log, url, http)
