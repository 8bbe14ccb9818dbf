"""Which engine runs a model that needs features. The engines are the ONNX engine under other names."""

from dataclasses import replace

import pytest

from infercore import AsyncLLM, ConfigError, EngineError, ModelError, SamplingParams
from infercore.llm import EngineFactory, lend
from infercore.plugins import Registry
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import registry_of

ONNX = Registry.installed().engine("onnx")
PLAIN = replace(ONNX, name="plain", priority=9, features=())
ABLE = replace(ONNX, name="able", priority=2, options=["tiles"])
HALVES = replace(ONNX, name="halves", priority=1, dtypes=["float16"])
ALL = registry_of(PLAIN, HALVES, ABLE)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return str(write_checkpoint(tmp_path_factory.mktemp("windowed"), model_type="mistral", sliding_window=8))


def chosen(model, registry=ALL, **options):
    return EngineFactory(model, registry=registry, **options).spec.name


def test_the_best_engine_that_has_the_features_is_chosen(tiny_llama, windowed):
    assert chosen(tiny_llama) == "plain"
    assert chosen(windowed) == "able"
    assert chosen(windowed, dtype="float16") == "halves"


def test_a_named_engine_refuses_a_feature_by_name_and_says_who_has_it(windowed):
    with pytest.raises(ModelError, match=r"needs local_layers, which the plain engine lacks\. .*: halves, able\.$"):
        chosen(windowed, engine="plain")


def test_with_no_usable_engine_that_has_a_feature_the_error_says_why(windowed):
    def no_driver():
        raise ImportError("libcuda is missing")

    with pytest.raises(ModelError, match=r"needs local_layers, .* No installed engine has"):
        chosen(windowed, registry_of(PLAIN))
    with pytest.raises(ModelError, match=r"needs local_layers, .* The able engine cannot run here: .*libcuda"):
        chosen(windowed, registry_of(PLAIN, replace(ABLE, devices=no_driver)))


def test_settings_are_checked_against_the_engine_that_is_chosen_in_the_end(tiny_llama, windowed):
    assert chosen(windowed, engine_options={"tiles": "2"}) == "able"
    with pytest.raises(ConfigError, match="no engine option 'tiles'"):
        chosen(tiny_llama, engine_options={"tiles": "2"})
    with pytest.raises(ConfigError, match="The halves engine has no dtype 'float32'"):
        chosen(windowed, registry_of(PLAIN, HALVES), dtype="float32")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "typo"}, "an engine 'typo'"),
        ({"engine": "plain", "engine_options": {"tiles": "2"}}, "no engine option 'tiles'"),
        ({"engine_options": {"typo": "2"}}, "no engine option 'typo'"),
        ({"device": "abacus"}, "no device 'abacus'"),
    ],
)
def test_a_mistake_shows_before_the_model_is_looked_for(tmp_path, options, message):
    with pytest.raises((ConfigError, EngineError), match=message):
        chosen(tmp_path / "absent", **options)


async def test_a_node_chooses_by_the_heads_model_and_a_head_with_no_such_engine_runs_no_layers(windowed):
    async with (
        lend(listen="127.0.0.1:0", registry=ALL, threads=1) as address,
        AsyncLLM(windowed, registry=registry_of(PLAIN), peers=[address], dtype="float32") as llm,
    ):
        (result,) = await llm.generate("hi", SamplingParams(max_tokens=3, ignore_eos=True))
        assert len(result.tokens) == 3
        assert [stage["engine"] for stage in llm.status()["stages"]] == ["able"]


async def test_a_node_with_its_own_model_refuses_to_start_on_an_engine_that_lacks_a_feature(windowed):
    with pytest.raises(ModelError, match="which the plain engine lacks"):
        async with lend(listen="127.0.0.1:0", registry=ALL, engine="plain", model=windowed):
            pass
