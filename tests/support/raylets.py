"""A real Ray cluster. Each raylet has a host of its own, in a network of namespaces that reaches nothing else."""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

import psutil

from tests.support.network import Network
from tests.support.processes import Running, serving

ADDRESS = "10.7.0.1:6379"
LAUNCH = ["--launcher", "ray", "--launcher-option", f"address={ADDRESS}"]

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_health_check_period_ms": "500",  # a refused connection fails a check at once, and a busy machine does not
    "RAY_health_check_initial_delay_ms": "500",
    "RAY_enable_worker_prestart": "0",
    "RAY_memory_monitor_refresh_ms": "0",
}


class Raylet(Running):
    def processes(self):
        with suppress(psutil.NoSuchProcess):
            return [own := psutil.Process(self.process.pid), *own.children(recursive=True)]
        return []

    def actors(self):
        return [process for process in self.processes() if _title(process).startswith("ray::Node")]

    def kill(self):
        for process in self.processes() if self.process.returncode is None else ():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


class Ray(ExitStack):
    """Its first machine lends no CPUs. infercore's head runs there, as it would on KubeRay's head pod."""

    def __enter__(self):
        self._network, self._numbers, self.raylets = self.enter_context(Network()), count(1), []
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="r", ignore_cleanup_errors=True)))
        self.env = _SETTINGS | {"RAY_TMPDIR": str(self._folder), "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        self.host = self._start(["--head", "--port=6379", "--include-dashboard=false", "--num-cpus=0"], {}).host
        return self

    def add(self, cpus, *arguments, env=None):
        return self._start([f"--address={ADDRESS}", f"--num-cpus={cpus}", *arguments], env or {})

    def actors(self):
        return [actor for raylet in self.raylets for actor in raylet.actors()]

    def serving(self, *arguments, **options):
        return serving(*LAUNCH, *arguments, env=self.env, host=self.host, **options)

    def _start(self, arguments, env):
        host = self._network.host(ip := f"10.7.0.{next(self._numbers)}")
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
        sizes = [f"--node-ip-address={ip}", "--num-gpus=0", f"--object-store-memory={80 * 2**20}"]
        with (log := self._folder / f"{ip}.log").open("wb") as output:
            environment = os.environ | self.env | env | {"PYTHONUNBUFFERED": "1"}
            command = [*host.prefix, *start, *sizes, *arguments]
            # Ray cleans up by signalling process groups, so it must not share one with the tests.
            process = subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)
        self.raylets.append(raylet := Raylet(process, log))
        raylet.host, raylet.ip = host, ip
        self.callback(raylet.kill)
        raylet.logged("Ray runtime started")
        return raylet


def _title(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""
