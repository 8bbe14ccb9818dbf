"""A real Triton Inference Server on loopback. tools/triton_server.py installs it."""

import os
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.support.processes import Running, infercore

_FLAGS = [
    *(f"--allow-{service}=false" for service in ("http", "metrics", "sagemaker", "vertex-ai")),
    "--grpc-address=127.0.0.1",
    "--disable-auto-complete-config",
    "--exit-timeout-secs=2",
]


def export(repository, *arguments):
    done = infercore("triton", "export", repository, "--engine", "onnx", "--threads", 1, *arguments)
    assert done.returncode == 0, done.stderr
    return repository


class Triton(ExitStack):
    """It keeps its port when it is started again."""

    def __init__(self, repository, *, starts=True):
        super().__init__()
        self._repository, self._starts, self._process = repository, starts, None
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self._prefix = f"infercore-test-{self._port}-"
        self.url = f"127.0.0.1:{self._port}"
        self.options = ["--engine", "triton", "--engine-option", f"url={self.url}"]

    def __enter__(self):
        self.log = Path(self.enter_context(tempfile.TemporaryDirectory()), "log")
        self.callback(self.kill)
        with ExitStack() as on_failure:
            on_failure.push(self)
            if self._starts:
                self.start()
            on_failure.pop_all()
        return self

    def start(self):
        program = Path(os.environ.get("TRITON_SERVER", Path(__file__).parents[2] / "build/triton/tritonserver"))
        assert program.exists(), f"There is no {program}. Run: python tools/triton_server.py {program.parent}"
        command = [program, f"--model-repository={self._repository}", f"--grpc-port={self._port}", *_FLAGS]
        command.append(f"--backend-config=python,shm-region-prefix-name={self._prefix}")
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        with self.log.open("wb") as output:
            self._process = subprocess.Popen(command, stdout=output, stderr=output, env=env, start_new_session=True)
        self.logged = Running(self._process, self.log).logged
        self.logged("Started GRPCInferenceService")

    def signal(self, number, with_models=True):
        """Each model is a process too."""
        (os.killpg if with_models else os.kill)(self._process.pid, number)

    def kill(self):
        if self._process is not None:
            with suppress(ProcessLookupError):
                self.signal(signal.SIGKILL)
            self._process.wait()
            # A killed Triton leaves its shared memory behind.
            for path in Path("/dev/shm").glob(f"{self._prefix}*"):
                path.unlink(missing_ok=True)
            self._process = None
            print(f"--- tritonserver\n{self.log.read_text()[-4000:]}")  # shown if the test fails
