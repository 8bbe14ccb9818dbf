import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from infercore import LLM
from infercore.plugins import hooks
from tests.support.network import Network
from tests.support.processes import infercore, running

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODERS = ("sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2")
BRIEF = {"MODEL": MODEL, "THREADS": "1", "MAX_TOKENS": "8", "RUNS": "1", "PROMPT_TOKENS": "8", "NEW_TOKENS": "8"}
READY = {"serve": "Serving on", "node": "is listening on"}


def examples(language):
    blocks = re.compile(rf"(<!-- not run: .+? -->\n)?```{language}\n((?s:.*?))```")
    return [
        pytest.param(code, id=f"{page.name}-{index}")
        for page in PAGES
        for index, (excuse, code) in enumerate(blocks.findall(page.read_text("utf-8")))
        if not excuse
    ]


@pytest.fixture(scope="module")
def offline():
    for model in (MODEL, *ENCODERS):
        LLM(model).close()
    return {f"INFERCORE_{name}": value for name, value in BRIEF.items()} | {"HF_HUB_OFFLINE": "1"}


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has network namespaces.")
@pytest.mark.parametrize("code", examples("sh"))
def test_a_shell_example_runs(code, offline, tmp_path):
    """Each has a machine of its own, so ports and discovery are as written. A server stays up for the later lines."""
    (tmp_path / ".curlrc").write_text("fail\nnoproxy = *\n")
    env = (
        os.environ
        | offline
        | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "CURL_HOME": str(tmp_path)}
    )
    if re.search(r"^(curl|infercore status)", code, re.MULTILINE) and "infercore serve" not in code:
        code = f"infercore serve\n{code}"
    with Network() as network, ExitStack() as servers:
        host = network.host("10.0.0.1")
        for line in code.splitlines():
            words = [word for word in shlex.split(line, comments=True) if word != "&"]
            if words[0] == "infercore" and words[1] in READY:
                servers.enter_context(running(*words[1:], env=env, host=host)).logged(READY[words[1]])
                continue
            script = f"set -eo pipefail\n{line}\nenv -0 > variables"
            command = [*host.prefix, "bash", "-c", script]
            done = subprocess.run(command, cwd=tmp_path, env=env, input=b"Hello", capture_output=True, check=False)
            assert done.returncode == 0, (line, done.stdout, done.stderr)
            env = dict(pair.split("=", 1) for pair in (tmp_path / "variables").read_text().split("\0") if pair)


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted(ROOT.glob("plugins/*/README.md"))], ids=lambda page: page.parent.name + page.stem
)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("code", examples("python"))
def test_a_python_example_runs(code, tmp_path):
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "name",
    ["pyproject.toml", "src/infercore_numpy/__init__.py", "src/infercore_numpy/engine.py", "tests/test_numpy.py"],
)
def test_the_tutorial_shows_the_example_as_it_is(name):
    assert (ROOT / "examples/numpy_engine" / name).read_text() in (ROOT / "docs/writing-a-plugin.md").read_text("utf-8")


def test_the_tutorial_has_an_example_of_each_hook():
    tutorial = "".join((ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("writing-a-plugin", "hooks"))
    declared = {name for name in vars(hooks) if name.startswith("infercore_")}
    assert set(re.findall(r"def (infercore_\w+)", tutorial)) == declared


def test_the_tutorials_command_runs(tiny_llama, capsys):
    page = (ROOT / "docs/hooks.md").read_text("utf-8")
    exec(re.search(r"## A command.*?```python\n(.*?)```", page, re.DOTALL)[1], plugin := {})
    plugin["infercore_commands"]()[0].run([str(tiny_llama)])
    assert int(capsys.readouterr().out) == json.loads((tiny_llama / "config.json").read_text())["num_hidden_layers"]


def test_each_flag_that_other_tools_are_mapped_to_exists():
    rows = re.findall(r"^\|.*?\|(.*)\|$", (ROOT / "docs/switching.md").read_text("utf-8"), re.MULTILINE)
    named = set(re.findall(r"--[a-z][\w-]+", "".join(rows)))
    helps = "".join(infercore(command, "--help").stdout for command in ("run", "serve", "status"))
    known = set(re.findall(r"--[a-z][\w-]+", helps))
    assert len(named) > 20
    assert named <= known


def test_ci_runs_the_readmes_test_command():
    command = (ROOT / ".ci" / "run").read_text().splitlines()[-1]
    assert f"```sh\n{command}\n```" in (ROOT / "README.md").read_text("utf-8")
