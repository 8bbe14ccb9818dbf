import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.network import Network
from tests.support.processes import infercore, running

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has systemd and network namespaces.")

DEPLOY = Path(__file__).parents[2] / "deploy"
UNIT, DOCKERFILE = ((DEPLOY / name).read_text() for name in ("infercore.service", "Dockerfile"))
SETTINGS = {"INFERCORE_ENGINE": "dummy", "INFERCORE_API_KEY": "made-up"}


def words(text, before):
    return re.findall(rf"^{before}(.+)", text, re.MULTILINE)


def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    (unit := tmp_path / "infercore.service").write_text(UNIT.replace("/opt/infercore", sys.prefix))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True, check=False)
    assert (done.returncode, [line for line in done.stderr.splitlines() if "infercore" in line]) == (0, [])


def test_the_image_starts_the_units_command_on_every_address_and_passes_its_health_check():
    (command,), (check,) = (map(json.loads, words(DOCKERFILE, before)) for before in ("CMD", "HEALTHCHECK .* CMD"))
    assert words(UNIT, "ExecStart=/opt/infercore/bin/infercore ") == [" ".join(command)]
    env = SETTINGS | dict(each.split("=") for each in words(DOCKERFILE, "ENV (?=INFERCORE)"))
    with Network() as network:
        host = network.host("10.0.0.1")
        assert infercore(*check[1:], env=env, host=host).returncode == 1
        with running(*command, env=env, host=host) as server:
            server.logged("Serving on")
            assert infercore(*check[1:], env=env, host=host).returncode == 0
            assert infercore("status", "--url", "http://10.0.0.1:8000", env=env, host=host).returncode == 0
