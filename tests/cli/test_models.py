"""`pull`, `list` and `rm`, and the hints and completion for a model's name."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.hub import small_hub
from tests.support.processes import COMMAND, error_of, infercore

pytestmark = pytest.mark.slow


@pytest.fixture
def env(tiny_llama, tmp_path):
    """That of a machine which has pulled org/tiny and run it."""
    with small_hub(tiny_llama) as hub:
        env = hub.env_for(tmp_path) | {"OLLAMA_MODELS": str(tmp_path / "ollama")}
        assert "There are no models yet" in infercore("list", env=env).stdout
        assert "org/tiny is on this machine" in infercore("pull", "org/tiny", env=env).stdout
    assert infercore("run", "-m", "org/tiny", "a", "--max-tokens", 1, env=env).returncode == 0
    return env


def listed(env):
    return {each.pop("model"): each for each in json.loads(infercore("list", "--json", env=env).stdout)}


def answered(answer, *arguments, env):
    """Run the command with a terminal for its input."""
    ours, theirs = os.openpty()
    try:
        os.write(ours, answer)
        return subprocess.run([*COMMAND, *arguments], stdin=theirs, capture_output=True, env=os.environ | env).stdout
    finally:
        os.close(ours), os.close(theirs)


def test_list_has_both_sizes_and_rm_asks_before_it_touches_the_shared_cache(env, tiny_llama):
    entry = listed(env)["org/tiny"]
    assert (entry["task"], entry["size"]) == ("generate", (tiny_llama / "model.safetensors").stat().st_size)
    assert entry["converted"] > entry["size"] / 8
    assert "add --yes" in infercore("rm", "org/tiny", env=env).stderr
    assert b"other programs share" in answered(b"\n", "rm", "org/tiny", env=env)
    assert listed(env) == {"org/tiny": entry | {"converted": 0}}
    assert b"Deleted" in answered(b"y\n", "rm", "org/tiny", env=env)
    assert listed(env) == {}
    assert "infercore list" in error_of(infercore("rm", "org/tiny", env=env))


def test_rm_of_a_folder_deletes_only_its_copies(tiny_llama, tmp_path):
    env = {"INFERCORE_CACHE_DIR": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
    before = sorted(tiny_llama.iterdir())
    assert infercore("run", "-m", tiny_llama, "a", "--max-tokens", 1, env=env).returncode == 0
    assert listed(env)[tiny_llama.name]["converted"] > 0
    assert infercore("rm", tiny_llama, "--yes", env=env).returncode == 0
    assert (tiny_llama.name in listed(env), sorted(tiny_llama.iterdir())) == (False, before)


def test_a_shell_completes_the_names_on_this_machine(env):
    asked = {"_INFERCORE_COMPLETE": "complete_bash", "COMP_WORDS": "infercore run -m or", "COMP_CWORD": "3"}
    script = Path(sys.executable).with_name("infercore")
    assert subprocess.check_output([script], env=os.environ | env | asked).split() == [b"org/tiny"]


@pytest.mark.parametrize(("prompt", "hints"), [("llama3.2", True), ("org/tiny", True), ("Hello", False)])
def test_a_prompt_that_looks_like_a_model_gets_a_hint(prompt, hints):
    done = infercore("run", prompt, "--engine", "dummy")
    assert (done.returncode, f"give: -m {prompt}" in done.stderr) == (0, hints)


def test_a_name_like_ollamas_gets_a_hint(tmp_path, tiny_llama):
    with small_hub(tiny_llama) as hub:
        assert "ollama:llama3.2:3b" in error_of(infercore("run", "a", "-m", "llama3.2:3b", env=hub.env_for(tmp_path)))


def test_a_name_that_no_repository_could_have_is_not_blamed_on_the_network():
    error = error_of(infercore("pull", "llama3.2:1b", env={"HF_ENDPOINT": "http://127.0.0.1:1"}))
    assert "the form of an id. If Ollama has it" in error
