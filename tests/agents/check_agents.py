"""The real coding agents against the server, set up only as docs/agents.md says. `nox -s agents` runs this.

Each agent has a network of its own with only loopback, a scratch home and a made-up key. $AGENTS is the folder in which
npm installed them.
"""

import json
import os
import re
import shlex
import shutil
import struct
import subprocess
import zlib
from dataclasses import dataclass
from pathlib import Path

import pytest

from infercore.models.hub import tokenizer_folder
from tests.agents.scripted import END, VOCABULARY
from tests.support.checkpoints import write_checkpoint
from tests.support.network import Network
from tests.support.plugins import installed
from tests.support.processes import serving

HERE = Path(__file__).parent
MANUAL = (HERE.parents[1] / "docs/agents.md").read_text()
MODULES = Path(os.environ["AGENTS"], "node_modules")
NOTE = "[Left out: image."


def documented(heading):
    """The first block of code under a heading of the manual."""
    return re.search(rf"^## {heading}\n.*?^```\w+\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)[1]


def call(name, **arguments):
    markup = json.dumps({"name": name, "arguments": arguments})
    return f"<think>\nA tool will tell.\n</think>\nOne moment.\n<tool_call>\n{markup}\n</tool_call>"


def png():
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    head, rows = b"IHDR" + struct.pack(">IIBBBBB", 32, 32, 8, 0, 0, 0, 0), (b"\0" + b"\x80" * 32) * 32
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (head, b"IDAT" + zlib.compress(rows), b"IEND")))


@dataclass
class Machine:
    """The server, and a project for an agent to work in."""

    folder: Path
    host: object
    server: object

    def follow(self, script):
        (self.folder / "script.json").write_text(json.dumps(script))

    def run(self, *command, setup=""):
        env = {"PATH": os.environ["PATH"], "HOME": str(self.folder / "home"), "TMPDIR": str(self.folder / "tmp")}
        line = [*self.host.prefix, "sh", "-c", f'{setup}\nexec "$@"', "sh", *map(str, command)]
        done = subprocess.run(
            line, cwd=self.folder / "project", env=env, input="", capture_output=True, text=True, timeout=200
        )
        print(done.stdout[-3000:], done.stderr[-3000:])
        return done.stdout

    def prompts(self):
        return [json.loads(line) for line in (self.folder / "prompts.jsonl").read_text().splitlines()]

    def turns(self):
        """The length of each answered prompt, and how much of it was cached."""
        found = re.findall(r"done: (\d+) tokens in \((\d+) cached", self.server.log.read_text())
        return [(int(length), int(cached)) for length, cached in found]


class Codex:
    package = "@openai/codex"
    asks_for_summary = "CONTEXT CHECKPOINT COMPACTION"

    def __init__(self, machine):
        self._machine = machine
        (config := machine.folder / "home/.codex").mkdir()
        (config / "config.toml").write_text(documented("Codex"))

    def read(self, path):
        return call("exec_command", cmd=f"cat {path}")

    def look(self, path):
        return call("view_image", path=path)

    def ask(self, prompt):
        return self._machine.run(MODULES / ".bin/codex", "exec", "--skip-git-repo-check", prompt)


class ClaudeCode:
    package = "@anthropic-ai/claude-code"
    asks_for_summary = "create a detailed summary"

    def __init__(self, machine):
        self._machine = machine

    def read(self, path):
        return call("Bash", command=f"cat {path}")

    def look(self, path):
        return call("Read", file_path=str(self._machine.folder / "project" / path))

    def ask(self, prompt):
        launcher = MODULES / self.package / "cli-wrapper.cjs"  # which needs no install script
        return self._machine.run("node", launcher, "--print", prompt, setup=documented("Claude Code"))


class Vercel:
    package = "ai"
    asks_for_summary = "Sum up what you were doing."

    def __init__(self, machine):
        self._machine, project = machine, machine.folder / "project"
        (project / "node_modules").symlink_to(MODULES)
        (project / "model.mjs").write_text(documented("The Vercel AI SDK"))
        shutil.copy(HERE / "vercel.mjs", project)

    def read(self, path):
        return call("read", path=path)

    def look(self, path):
        return call("look", path=path)

    def ask(self, prompt):
        return self._machine.run("node", "vercel.mjs", prompt)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """SmolLM3's tokenizer and chat template, on weights that are never read."""
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": 2**17, "num_hidden_layers": 1}
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), **sizes, eos_token_id=END)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(tokenizer_folder("HuggingFaceTB/SmolLM3-3B") / name, folder)
    return folder


@pytest.fixture
def machine(tmp_path, model):
    for name in ("home", "project", "plugin", "tmp"):
        (tmp_path / name).mkdir()
    env = installed(tmp_path / "plugin", (HERE / "scripted.py").read_text())
    flags = shlex.split(documented("The server").replace("MODEL", shlex.quote(str(model))))[2:]
    own = "--engine", "scripted", "--engine-option", f"folder={tmp_path}", "--port", 8000
    with Network() as network, serving(*flags, *own, env=env, host=(host := network.host())) as server:
        yield Machine(tmp_path, host, server)


@pytest.fixture(params=[Codex, ClaudeCode, Vercel])
def agent(request, machine):
    return request.param(machine)


def test_it_calls_a_tool_reads_an_image_and_reuses_its_prompt(machine, agent, capsys):
    (machine.folder / "project/word.txt").write_text("marmalade\n")
    (machine.folder / "project/grey.png").write_bytes(png())
    machine.follow({"Find the word.": agent.read("word.txt"), "marmalade": agent.look("grey.png"), NOTE: "All seen."})
    assert "All seen." in agent.ask("Find the word.")
    assert " refused " not in machine.server.log.read_text()
    turns = machine.turns()
    second = next(index for index, prompt in enumerate(machine.prompts()) if "marmalade" in prompt)
    (length, _), (_, reused) = turns[second - 1 : second + 1]
    version = json.loads((MODULES / agent.package / "package.json").read_text())["version"]
    with capsys.disabled():
        print(f"\n{agent.package} {version}: the second turn reused {reused} tokens. The first had {length}.")
    assert reused > 0.95 * length


def test_it_overflows_the_context_and_recovers(machine, agent):
    """Agents guess four characters a token, and these files have one. So they do not see the overflow coming."""
    script = {"Read the files.": agent.read("0.txt"), "End of file 3.": "Recovered."}
    for number, lines in enumerate((600, 600, 900)):
        (machine.folder / f"project/{number}.txt").write_text("1 2 3 4 5 6 7 8\n" * lines + f"End of file {number}.\n")
        script[f"End of file {number}."] = agent.read(f"{number + 1}.txt")
    (machine.folder / "project/3.txt").write_text("End of file 3.\n")
    summary = "One file is left."
    machine.follow(script | {agent.asks_for_summary: f"<summary>{summary}</summary>", summary: agent.read("3.txt")})
    assert "Recovered." in agent.ask("Read the files.")
    assert " refused with 400" in machine.server.log.read_text()
    assert summary in machine.prompts()[-1]
