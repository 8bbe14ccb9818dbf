"""A stage that is hosted in a real Triton, on the ONNX engine."""

import asyncio
import signal
import time
from dataclasses import replace

import pytest

from infercore import LLM, ConfigError, ModelError, SamplingParams, UnavailableError
from infercore.llm import EngineFactory
from tests.support.checkpoints import write_checkpoint
from tests.support.cluster import Cluster, Stream, complete_all, interrupted, layout, requests
from tests.support.processes import error_of, infercore, serving, wait_until
from tests.support.triton import Triton, export

pytestmark = pytest.mark.slow

PARAMS = SamplingParams(max_tokens=16, seed=5, top_p=0.9, logprobs=3, prompt_logprobs=1, ignore_eos=True)
BODIES = requests(4, 24)


@pytest.fixture(scope="module")
def repository(tiny_llama, tmp_path_factory):
    folder = export(tmp_path_factory.mktemp("models"), "--model", tiny_llama, "--lease", 3)
    return export(folder, "--model", tiny_llama, "--name", "middle", "--layers", "1-2")


@pytest.fixture(scope="module")
def triton(repository):
    with Triton(repository) as server:
        yield server


@pytest.fixture(scope="module")
def alone(tiny_llama):
    with serving("--model", tiny_llama, "--engine", "onnx", "--dtype", "float32", "--threads", 1) as server:
        yield lambda bodies: complete_all(server, bodies)


def through(triton, model, name="infercore", engine="triton", **options):
    return LLM(model, engine=engine, engine_options={"url": triton.url, "model": name}, threads=1, **options)


def arguments(triton, model=None):
    own = [*triton.options, "--engine-option", "model=infercore"]
    return own if model is None else [*own, "--model", model, "--dtype", "float32"]


@pytest.mark.parametrize("precision", [{"dtype": "float32"}, {"quantize": "int8"}], ids=str)
def test_alone_or_between_other_stages_it_gives_what_its_engine_gives(triton, tiny_llama, precision):
    with LLM(tiny_llama, engine="onnx", threads=1, **precision) as llm:
        expected = llm.generate("Hello", PARAMS)
    for placement in ({}, {"name": "middle", "engine": ["onnx", "triton", "onnx"], "split": [1, 2, 1]}):
        with through(triton, tiny_llama, **placement, **precision) as llm:
            assert llm.generate("Hello", PARAMS) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "middle"}, "It hosts layers 1 to 2, not 0 to 3"),
        ({"split": [2, 2]}, "only one stage of a split"),
        ({"name": "typo"}, "model=NAME. It has: infercore, middle"),
        ({"dtype": "bfloat16"}, "The onnx engine has no dtype 'bfloat16'"),
    ],
)
def test_what_the_server_cannot_do_is_refused(triton, tiny_llama, options, message):
    with pytest.raises(ConfigError, match=message):
        through(triton, tiny_llama, **options)


def test_other_weights_of_the_same_shape_are_refused(triton, tmp_path):
    with pytest.raises(ModelError, match=r"at revision \w{40}, and the client has revision \w{40}"):
        through(triton, write_checkpoint(tmp_path, seed=1))


async def test_a_client_that_gives_up_while_it_loads_leaves_the_stage_free(triton, tiny_llama):
    factory = EngineFactory(tiny_llama, engine="triton", engine_options={"url": triton.url, "model": "middle"})
    shard, engine, other = replace(factory.whole, start_layer=1, end_layer=2), factory.create(), factory.create()
    await engine.estimate()
    loading = asyncio.create_task(engine.load(shard))
    await asyncio.sleep(0.01)
    loading.cancel()
    await engine.close()
    assert (await other.load(shard)).fork
    await other.close()


def test_a_server_that_comes_back_with_a_smaller_cache_is_not_overfilled(tiny_llama, tmp_path):
    with Triton(export(tmp_path, "--model", tiny_llama)) as triton, serving(*arguments(triton, tiny_llama)) as server:
        triton.kill()
        export(tmp_path, "--model", tiny_llama, "--memory", "6MiB", "--force")
        triton.start()
        wait_until(lambda: "with a smaller cache" in server.http.post("/v1/completions", json=BODIES[0]).text)
        assert server.http.get("/health").status_code == 503


def test_an_idle_client_keeps_its_lease_and_a_dead_ones_sequences_are_freed(triton, tiny_llama, alone):
    with serving(*arguments(triton, tiny_llama)) as server:
        time.sleep(4)  # longer than the lease
        with pytest.raises(UnavailableError, match="Another client has it"):
            through(triton, tiny_llama)
        assert complete_all(server, BODIES) == alone(BODIES)
        assert "gone silent" not in triton.log.read_text()
    triton.logged("The client has gone silent. Its layers and caches are freed.")
    through(triton, tiny_llama).close()


def test_a_server_that_is_away_or_was_restarted_gives_a_503_and_then_recovers(repository, tiny_llama, alone):
    def refusal():
        response = server.http.post("/v1/completions", json=BODIES[0])
        assert response.status_code == 503
        return response.json()["error"]["message"]

    def recovers():
        wait_until(lambda: server.http.get("/health").is_success)
        assert complete_all(server, BODIES) == alone(BODIES)

    with Triton(repository, starts=False) as triton, serving(*arguments(triton, tiny_llama), ready=False) as server:
        wait_until(lambda: f"The Triton server at {triton.url} is not available" in refusal())
        assert triton.url in error_of(infercore("run", "hi", *arguments(triton, tiny_llama)))
        triton.start()
        recovers()
        triton.kill()
        triton.start()
        assert triton.url in refusal()
        recovers()
        server.process.send_signal(signal.SIGSTOP)
        triton.logged("gone silent")
        server.process.send_signal(signal.SIGCONT)
        assert "has lost this client's caches" in refusal()
        recovers()
        stream = Stream(server, requests(1, 2000)[0])
        wait_until(lambda: stream.pieces)
        triton.signal(signal.SIGSTOP)
        stream.thread.join()
        assert "is not available" in stream.error
        assert server.http.get("/health").status_code == 503
        triton.kill()  # its Python backend may abort if it is thawed in the middle of a request
        triton.start()
        recovers()


def test_in_a_cluster_answers_outlive_the_server_and_the_node_fetches_no_weights(
    repository, tiny_llama, alone, tmp_path
):
    bodies = requests(4, 600)
    with Triton(repository) as triton, Cluster() as cluster:
        node = cluster.node("a", *arguments(triton), env={"INFERCORE_CACHE_DIR": str(tmp_path)})
        exact = ["--model", tiny_llama, "--engine", "onnx", "--dtype", "float32", "--threads", 1]
        head = cluster.head([node], *exact, "--split", "1,3")
        with interrupted(head, bodies, alone(bodies)):
            triton.kill()
        triton.start()
        wait_until(lambda: layout(head) == [("local", 0, 0), ("a", 1, 3)])
        assert complete_all(head, BODIES) == alone(BODIES)
    assert not list(tmp_path.rglob("*.safetensors"))
