"""Downloads, through the real client, from a small hub on loopback."""

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.hub import small_hub
from tests.support.processes import error_of, infercore

pytestmark = pytest.mark.slow


@pytest.fixture
def hub(tmp_path):
    with small_hub(write_checkpoint(tmp_path / "tiny", indexed=True)) as server:
        server.env = env = server.env_for(tmp_path)
        server.run = lambda model="org/tiny": infercore("run", "hi", "--max-tokens", 8, "--model", model, env=env)
        yield server


def test_a_model_is_downloaded_once_and_then_starts_without_the_network(hub):
    first = hub.run()
    assert first.stdout == hub.run(hub.folder).stdout != ""
    assert "Downloading layer3.safetensors" in first.stderr
    hub.requests.clear()
    assert hub.run().stdout == first.stdout
    assert hub.requests == []


@pytest.mark.parametrize("interrupted_at", ["tokenizer_config.json", "layer2.safetensors"])
def test_an_interrupted_download_carries_on(hub, interrupted_at):
    hub.withheld.add(interrupted_at)
    assert "org/tiny" in error_of(hub.run())
    hub.withheld.clear()
    hub.requests.clear()
    assert hub.run().stdout == hub.run(hub.folder).stdout != ""
    assert any(interrupted_at in path for path in hub.requests)


def test_random_weights_fetch_only_the_config_and_do_not_spoil_a_real_start(hub):
    options = ["--random-weights", "--concurrency", 1, "--runs", 1, "--new-tokens", 2]
    assert "with random weights" in infercore("bench", "--model", "org/tiny", *options, env=hub.env).stdout
    assert {path.rpartition("/")[2] for path in hub.requests if path.startswith("/org/")} == {"config.json"}
    assert hub.run().stdout == hub.run(hub.folder).stdout != ""


def test_a_revision_and_a_token_reach_the_hub(hub):
    env = hub.env | {"HF_TOKEN": "hf_secret"}
    assert infercore("run", "hi", "--max-tokens", 1, "--model", "org/tiny@v2", env=env).returncode == 0
    assert any(path.startswith("/api/models/org/tiny/revision/v2") for path in hub.requests)
    assert {header for path, header in hub.asked if "org/tiny" in path} == {"Bearer hf_secret"}


def test_a_model_that_has_only_a_pickle_is_not_downloaded(hub):
    (hub.folder / "model.safetensors.index.json").rename(hub.folder / "pytorch_model.bin")
    assert "infercore torch convert org/tiny NEW_FOLDER" in error_of(hub.run())
    assert not any("/resolve/" in path for path in hub.requests)


def test_a_wrong_name_gives_one_message(hub):
    assert "'org/typo' is not a folder, and cannot be fetched" in error_of(hub.run("org/typo"))


def test_an_unsupported_family_is_refused_before_its_weights_are_fetched(hub):
    write_checkpoint(hub.folder, indexed=True, model_type="mamba")
    assert "mamba" in error_of(hub.run())
    assert not any(path.endswith(".safetensors") for path in hub.requests)
