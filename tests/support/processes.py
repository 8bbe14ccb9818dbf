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


def infercore(*arguments, stdin=b"", env=None):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, env=os.environ | (env or {}), check=False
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


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(0.01)
    return result


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    http: httpx.Client
    log: Path

    def cluster(self):
        return self.http.get("/cluster").json()


@contextmanager
def serving(*arguments):
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as output:
        process = subprocess.Popen([*COMMAND, "serve", "--port", "0", *map(str, arguments)], stderr=output)

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"Serving on (\S+)\n", log.read_text())

        try:
            url = wait_until(address, timeout=280)[1]
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
                yield Server(process, url, http, log)
            assert "Traceback" not in log.read_text()
        finally:
            process.kill()
            process.wait()
