import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from infercore import LLM, ConfigError, ModelError
from infercore_triton.parameters import read_machine
from tests.support.checkpoints import write_checkpoint
from tests.support.encoders import write_encoder
from tests.support.families import CASES, save_random
from tests.support.processes import error_of, infercore
from tests.support.triton import export

pytestmark = pytest.mark.slow


def parameters(folder):
    config = text_format.Parse((folder / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())
    return {name: value.string_value for name, value in config.parameters.items()}


def test_any_path_stays_text_and_the_machines_settings_come_back(tmp_path):
    model = write_checkpoint(tmp_path / 'a "model" }\né')
    written = parameters(export(tmp_path, "--model", model, "--memory", "1GiB", "--device", "cuda:1") / "infercore")
    assert written["model"] == str(model)
    expected = {"engine": "onnx", "device": "cuda:1", "memory": "1GiB", "threads": 1, "engine_options": {}}
    assert read_machine(written) == expected
    with pytest.raises(ConfigError, match="exported in format 2"):
        read_machine(written | {"infercore_format": "2"})


def test_fauxpilots_model_has_fauxpilots_parameters(tmp_path, tiny_llama):
    written = parameters(
        export(tmp_path, "--model", tiny_llama, "--contract", "fauxpilot", "--quantize", "int8") / "py-model"
    )
    own = {"org_name": str(tiny_llama.parent), "model_name": tiny_llama.name}
    assert written.items() >= (own | {"use_half": "0", "use_int8": "1", "use_auto_device_map": "1"}).items()


def test_a_model_is_replaced_only_by_force(tmp_path, tiny_llama):
    export(tmp_path, "--model", tiny_llama, "--layers", "0-1")
    assert "--force" in error_of(infercore("triton", "export", tmp_path, "--model", tiny_llama))
    assert parameters(tmp_path / "infercore")["layers"] == "0-1"
    assert "layers" not in parameters(export(tmp_path, "--model", tiny_llama, "--force") / "infercore")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--layers", "2-4"], "from 0 to 3"),
        (["--name", "../up"], "A model's name"),
        (["--engine", "triton"], "only an engine that runs a checkpoint"),
        (["--quantize", "int8"], "client chooses the precision"),
        (["--contract", "fauxpilot", "--layers", "0-1"], "are for a stage"),
        (["--lease", 0], "--lease must be"),
    ],
)
def test_a_mistake_gives_one_message_and_writes_nothing(tmp_path, tiny_llama, arguments, message):
    assert message in error_of(infercore("triton", "export", tmp_path / "models", "--model", tiny_llama, *arguments))
    assert not list(tmp_path.iterdir())


def test_the_engine_needs_a_url(tiny_llama):
    assert "url=HOST:PORT" in error_of(infercore("run", "hi", "--engine", "triton", "--model", tiny_llama))


@pytest.mark.slow
def test_a_model_that_pools_is_refused(tmp_path):
    encoder = write_encoder(tmp_path / "encoder")
    assert "a model that generates" in error_of(infercore("triton", "export", tmp_path / "models", "--model", encoder))
    with pytest.raises(ModelError, match="needs pooling"):
        LLM(encoder, engine="triton")


def test_layers_that_share_a_cache_are_not_divided(tmp_path):
    save_random(model := tmp_path / "model", CASES["gemma4 small"])
    result = infercore("triton", "export", tmp_path / "models", "--model", model, "--engine", "onnx", "--layers", "0-3")
    assert "Layers 3 and 4 must be in one stage" in error_of(result)
