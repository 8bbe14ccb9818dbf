import json
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from infercore import LLM, EngineError, EngineSpec, SamplingParams, hookimpl
from infercore.models import Family
from infercore.models.families import llama
from infercore.plugins import Registry
from infercore.plugins.choice import EngineRequirements, best_engine
from infercore_dummy import DummyEngine
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import registry_of
from tests.support.plugins import installed
from tests.support.processes import error_of, infercore

SLOW = EngineSpec("slow", lambda _: DummyEngine())


def no_driver():
    raise ImportError("libcuda is missing")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import no_such_framework", "no_such_framework"),
        ("raise SystemExit('no licence')", "no licence"),
        ("INFERCORE_API_VERSION = 99", "plugin API 99"),
        ("from infercore import hookimpl\n@hookimpl\ndef infercore_engines(): return [1]", "no EngineSpec"),
        ("from infercore import hookimpl\n@hookimpl\ndef infercore_enignes(): return []", "infercore_enignes"),
    ],
)
def test_a_broken_plugin_is_named_and_the_others_work(tmp_path, source, reason):
    env = installed(tmp_path, source, "broken")
    rows = {line.split()[0]: line for line in infercore("engines", env=env).stdout.splitlines()}
    assert "failed to load" in rows["broken"]
    assert reason in rows["broken"]
    assert " usable " in rows["dummy"]
    assert reason in error_of(infercore("run", "hi", "--engine", "broken", env=env))


@pytest.mark.slow
def test_a_plugin_adds_a_command_but_cannot_replace_one(tmp_path):
    source = """
from infercore import ConfigError, hookimpl
from infercore.plugins import Command

def echo(arguments):
    if not arguments:
        raise ConfigError("Say something.")
    print(*arguments)

@hookimpl
def infercore_commands():
    return [Command("echo", echo, summary="It repeats you."), Command("token", echo)]
"""
    env = installed(tmp_path, source)
    assert infercore("echo", "--help", "me", env=env).stdout == "--help me\n"
    assert error_of(infercore("echo", env=env)) == "error: Say something."
    assert "'infercore echo'. It repeats you." in infercore("engines", env=env).stdout
    assert infercore("token", env=env).stdout.startswith("ic1-")
    assert "No such command" in infercore("typo", env=env).stderr


def test_loading_the_plugins_imports_no_framework():
    script = "import json, sys, infercore.plugins as p; p.Registry.installed(); print(json.dumps(list(sys.modules)))"
    modules = set(json.loads(subprocess.check_output([sys.executable, "-c", script])))
    assert "infercore_onnx" in modules
    assert not modules & {"mlx", "onnx", "onnxruntime", "torch", "transformers", "triton", "tritonclient"}
    assert not modules & {"pydantic", "starlette", "uvicorn"}


def test_the_built_in_parts_come_through_the_hooks_and_their_names_are_taken():
    registry = Registry()
    assert "llama" in {family.model_type for family in registry.families}
    for hook, kind, item in (
        ("infercore_partitioning_strategies", "strategy 'latency'", registry.strategies["latency"]),
        ("infercore_tool_formats", "tool format 'hermes'", registry.tool_formats["hermes"]),
        ("infercore_dialects", "dialect 'openai'", registry.dialects["openai"]),
    ):
        with pytest.raises(EngineError, match=f"already has the {kind}"):
            registry.register(SimpleNamespace(**{hook: hookimpl(lambda *, item=item: [item])}))


def test_a_missing_engine_gives_the_install_command():
    with pytest.raises(EngineError, match=r'pip install "\.\[onnx\]"'):
        Registry().engine("onnx")
    with pytest.raises(EngineError, match="Installed engines: slow"):
        registry_of(SLOW).engine("typo")


def test_the_best_usable_engine_is_chosen():
    fast = replace(SLOW, name="fast", priority=9)
    unusable = replace(SLOW, name="gpu", priority=99, devices=no_driver)
    assert best_engine(registry_of(SLOW, unusable, fast), None, EngineRequirements()) is fast
    with pytest.raises(EngineError, match="libcuda is missing"):
        best_engine(registry_of(unusable), None, EngineRequirements())


def test_the_choice_follows_the_device_and_the_precision():
    def on_a_gpu(device):
        return {None: 9, "cpu": -9}[device]  # a priority that fails counts as 0

    gpu = replace(SLOW, name="gpu", priority=on_a_gpu, devices=lambda: ["cuda", "cpu"], dtypes=["float16"])
    registry = registry_of(SLOW, gpu)
    assert best_engine(registry, None, EngineRequirements()) is gpu
    assert best_engine(registry, None, EngineRequirements(device="cpu")) is SLOW
    assert best_engine(registry, None, EngineRequirements(device="cuda:1")) is gpu
    assert best_engine(registry, None, EngineRequirements(dtype="float32")) is SLOW
    assert best_engine(registry, None, EngineRequirements(quantize="int4")) is gpu


def test_the_dummy_is_never_chosen():
    with pytest.raises(EngineError, match="pip install"):
        best_engine(registry_of(Registry.installed().engine("dummy")), None, EngineRequirements())
    with pytest.raises(EngineError, match="Pass --engine dummy"):
        best_engine(Registry.installed(), "dummy", EngineRequirements())


def test_two_plugins_cannot_share_an_engine_name():
    with pytest.raises(EngineError, match="already has"):
        registry_of(SLOW).register(SimpleNamespace(infercore_engines=hookimpl(lambda: [SLOW])))


def test_a_plugin_adds_a_family(tmp_path):
    registry = Registry.installed()
    registry.register(SimpleNamespace(infercore_model_families=hookimpl(lambda: [Family("alpaca", llama.read)])))
    with LLM(write_checkpoint(tmp_path, model_type="alpaca"), registry=registry) as llm:
        assert len(llm.generate("hi", SamplingParams(max_tokens=3, ignore_eos=True))[0].tokens) == 3
