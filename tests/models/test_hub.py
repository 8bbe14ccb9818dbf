"""Downloads, through the real client, from a small hub on loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import layouts
from tests.support.checkpoints import EOS, edit_json, write_checkpoint
from tests.support.hub import small_hub
from tests.support.processes import error_of, infercore
from tests.support.quantized import quantize, save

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
    for path in hub.folder.glob("*.safetensors*"):
        path.replace(hub.folder / "pytorch_model.bin")
    assert "infercore torch convert org/tiny NEW_FOLDER" in error_of(hub.run())
    assert not any("/resolve/" in path for path in hub.requests)


def test_a_wrong_name_gives_one_message(hub):
    assert "'org/typo' is not a folder, and cannot be fetched" in error_of(hub.run("org/typo"))


def test_an_unsupported_family_is_refused_before_its_weights_are_fetched(hub):
    write_checkpoint(hub.folder, indexed=True, model_type="mamba")
    assert "mamba" in error_of(hub.run())
    assert not any(path.endswith(".safetensors") for path in hub.requests)


def python(program, env):
    program = f"import huggingface_hub; from infercore.models import Checkpoint\n{program}"
    return subprocess.run(
        [sys.executable, "-c", program], env=os.environ | env, capture_output=True, text=True, check=True
    )


def test_files_that_another_program_did_not_cache_are_fetched_once(hub):
    cached = [path.name for path in hub.folder.glob("*.json")]
    (hub.folder / "chat_template.jinja").write_text("its own")
    edit_json(hub.folder / "generation_config.json", eos_token_id=5)
    python(f"[huggingface_hub.hf_hub_download('org/tiny', name) for name in {cached}]", hub.env)
    show = "own = Checkpoint('org/tiny').tokenizer; print(own.render_chat([]), sorted(own.eos_token_ids))"
    hub.refusals["c" * 40] = [403]
    unanswered = python(show, hub.env)
    assert unanswered.stdout == f"<s>[assistant] [{EOS}]\n"
    assert "Of org/tiny, the Hub did not give" in unanswered.stderr
    assert python(show, hub.env).stdout == f"its own [5, {EOS}]\n"
    hub.requests.clear()
    assert (python(show, hub.env).stdout, hub.requests) == (f"its own [5, {EOS}]\n", [])


@pytest.mark.parametrize(
    "layout",
    [
        *(layouts.in_subfolder, layouts.stale_index, layouts.no_index, layouts.one_file_and_stale_index),
        *(layouts.named_index, layouts.own_head_in_one_file),
    ],
)
def test_a_repository_is_read_as_its_folder_is_and_then_offline(hub, layout):
    shutil.rmtree(hub.folder)
    layouts.laid_out(hub.folder, layout)
    program = f"""
def show(model):
    read = Checkpoint(model).weights.read
    print(read('head').weight.sum(), [read('qkv', layer).weight.sum() for layer in range(4)])
show({str(hub.folder)!r}); show('org/tiny'); huggingface_hub.constants.HF_HUB_OFFLINE = True; show('org/tiny')"""
    local, downloaded, cached = python(program, hub.env).stdout.splitlines()
    assert local == downloaded == cached


def test_a_plan_downloads_no_weights_to_compare_a_stored_head(hub):
    layouts.copied_head(hub.folder)
    assert infercore("plan", "--model", "org/tiny", env=hub.env).returncode == 0
    assert not any(path.endswith(".safetensors") for path in hub.requests)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("adapter_model.safetensors", "LoRA adapter"), ("consolidated.safetensors", "It has consolidated")],
)
def test_a_repository_with_other_safetensors_says_what_it_has(hub, name, cause):
    for path in hub.folder.glob("*.safetensors*"):
        path.replace(hub.folder / name)
    assert cause in error_of(hub.run())


def test_a_cached_model_starts_although_the_hub_lists_a_further_file_and_refuses_it(hub):
    expected = hub.run().stdout
    (hub.folder / "chat_template.json").write_text("{}")
    shutil.rmtree(next(Path(hub.env["HF_HUB_CACHE"]).glob("*/.no_exist")))
    hub.withheld.add("chat_template.json")
    assert (done := hub.run()).stdout == expected != ""
    assert "The cached files are used as they are" in done.stderr


def test_a_quantised_model_is_planned_from_its_headers_and_runs_without_its_part_for_images(hub, tmp_path):
    quantize(hub.folder, "awq")
    save({"visual.proj.weight": np.ones((2, 2), np.float32)}, hub.folder / "images.safetensors")
    files = json.loads((index := hub.folder / "model.safetensors.index.json").read_text())["weight_map"]
    edit_json(index, weight_map=files | {"visual.proj.weight": "images.safetensors"})
    options = "--model", "org/tiny", "--engine", "onnx"
    assert "0-3" in infercore("plan", *options, env=hub.env).stdout
    assert not list((tmp_path / "hub").glob("*/snapshots/*/*.safetensors"))
    assert infercore("run", "hi", "--max-tokens", 1, *options, env=hub.env).returncode == 0
    assert not any("images" in path for path in hub.requests)
