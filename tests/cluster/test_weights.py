"""A tiny model with tied embeddings. Each machine has caches of its own."""

import asyncio
import hashlib
import json
import shutil

import pytest
from safetensors import safe_open

from infercore import LLM, SamplingParams
from infercore.cluster.errors import NodeError
from infercore.cluster.weights.origins import PIECE_BYTES, HeadOrigin
from infercore.cluster.weights.weight_server import WeightServer
from infercore.cluster.wire import node_pb2 as pb
from infercore.models import Checkpoint
from tests.support.checkpoints import write_checkpoint
from tests.support.cluster import complete, layout
from tests.support.damage import damage
from tests.support.hub import small_hub
from tests.support.processes import infercore, wait_until

pytestmark = pytest.mark.slow

ONNX = ["--engine", "onnx", "--threads", 1]
EXACT = [*ONNX, "--dtype", "float32"]
BODY = {"prompt": "Hello", "max_tokens": 24, "ignore_eos": True}


@pytest.fixture(scope="module")
def expected(tiny_llama):
    with LLM(tiny_llama, engine="onnx", dtype="float32") as llm:
        return llm.generate("Hello", SamplingParams(max_tokens=24, ignore_eos=True))[0].text


def own(folder):
    return {"INFERCORE_CACHE_DIR": str(folder / "cache")}


def stored(folder):
    """The path of each tensor that a node keeps."""
    paths = {}
    for path in folder.glob("cache/weights/v1/*/*.safetensors"):
        with safe_open(path, "numpy") as file:
            paths |= dict.fromkeys(file.keys(), path)
    return paths


def parts(folder):
    return {".".join(name.split(".")[1:3]).removesuffix(".weight") for name in stored(folder)}


def test_nodes_get_only_their_own_layers_from_the_head_and_keep_them(cluster, tiny_llama, expected, tmp_path):
    nodes = [cluster.node(name, *ONNX, env=own(tmp_path / name)) for name in "ab"]
    head = cluster.head(nodes, "--model", tiny_llama, *EXACT, "--split", "1,2,1")
    assert complete(head, BODY) == expected
    assert parts(tmp_path / "a") == {"layers.1", "layers.2"}
    assert parts(tmp_path / "b") == {"layers.3", "norm", "embed_tokens"}
    head.logged(r"a is fetching layers 1 to 2 from the head: (\S+ KiB) of \1")
    for node in nodes:
        node.kill()
    cut_short = stored(tmp_path / "b")["model.norm.weight"]
    cut_short.write_bytes(cut_short.read_bytes()[:-1])
    for node in nodes:
        node.start()
    wait_until(lambda: all("Now loading" in node.log.read_text() for node in nodes) and len(layout(head)) == 3)
    assert complete(head, BODY) == expected
    assert "fetching" not in nodes[0].log.read_text()
    nodes[1].logged("from the head: 256 B of 256 B")


def test_damaged_tensors_are_fetched_again_when_the_engine_comes_to_read_them(cluster, tiny_llama, expected, tmp_path):
    node = cluster.node("a", *ONNX, env=own(tmp_path))
    head = cluster.head([node], "--model", tiny_llama, *EXACT, "--split", "0,4", "--memory", 0)
    node.kill()
    wait_until(lambda: not layout(head))
    for layer in (1, 3):
        damage(stored(tmp_path)[f"model.layers.{layer}.mlp.up_proj.weight"])
    shutil.rmtree(tmp_path / "cache" / "onnx")
    node.start()
    wait_until(lambda: layout(head))
    assert complete(head, BODY) == expected
    assert node.log.read_text().count("is damaged, so it will be fetched again") == 2


@pytest.mark.parametrize("indexed", [False, True], ids=["one file", "indexed"])
def test_a_node_takes_only_the_ranges_of_its_layers_from_the_hub(cluster, expected, tmp_path, indexed):
    with small_hub(write_checkpoint(tmp_path / "tiny", indexed=indexed)) as hub:
        node = cluster.node("a", *ONNX, env=hub.env_for(tmp_path / "a"))
        head = cluster.head([node], "--model", "org/tiny", *EXACT, "--split", "3,1", env=hub.env_for(tmp_path / "head"))
        assert complete(head, BODY) == expected
    assert "from the head" not in node.log.read_text()
    assert parts(tmp_path / "a") == {"layers.3", "norm", "embed_tokens"}
    assert 0 < sum(hub.ranges) < 0.4 * sum(path.stat().st_size for path in hub.folder.glob("*.safetensors"))


@pytest.mark.parametrize("trouble", ["offline", "no ranges"])
def test_a_node_that_the_hub_fails_turns_to_the_head(cluster, expected, tmp_path, trouble):
    with small_hub(write_checkpoint(tmp_path / "tiny", indexed=True)) as hub:
        hub.knows_ranges = trouble != "no ranges"
        env = hub.env_for(tmp_path / "a") | {"HF_HUB_OFFLINE": str(int(trouble == "offline"))}
        node = cluster.node("a", *ONNX, env=env)
        head = cluster.head([node], "--model", "org/tiny", *EXACT, "--split", "0,4", env=hub.env_for(tmp_path / "head"))
        assert complete(head, BODY) == expected
    node.logged("fetching layers 0 to 3 from the head")


def test_a_model_that_the_node_has_downloaded_is_used_where_it_lies(cluster, expected, tmp_path):
    with small_hub(write_checkpoint(tmp_path / "tiny")) as hub:
        env = hub.env_for(tmp_path / "a")
        assert infercore("run", "hi", "--max-tokens", 1, "--model", "org/tiny", env=env).returncode == 0
        node = cluster.node("a", *ONNX, env=env)
        head = cluster.head([node], "--model", "org/tiny", *EXACT, "--split", "2,2", env=hub.env_for(tmp_path / "head"))
        assert complete(head, BODY) == expected
    assert (stored(tmp_path / "a"), hub.ranges) == ({}, [])


def test_a_node_with_its_own_copy_is_refused_unless_it_is_the_same(cluster, tiny_llama, expected, tmp_path):
    same, other = shutil.copytree(tiny_llama, tmp_path / "same"), write_checkpoint(tmp_path / "other", seed=1)
    nodes = [cluster.node(copy.name, *ONNX, "--model", copy, env=own(tmp_path)) for copy in (same, other)]
    head = cluster.head(nodes, "--model", tiny_llama, *EXACT, "--split", "2,2")
    assert complete(head, BODY) == expected
    assert stored(tmp_path) == {}
    refusal = head.logged(r"other is not in the cluster\. (.*)")[1]
    assert all(Checkpoint(str(copy)).fingerprint in refusal for copy in (tiny_llama, other))


def test_weights_that_change_under_a_running_head_are_never_mixed_in(cluster, tmp_path):
    model = write_checkpoint(tmp_path / "model")
    nodes = [cluster.node(name, *ONNX, env=own(tmp_path / name)) for name in "ab"]
    head = cluster.head(nodes, "--model", model, *EXACT, "--split", "1,2,1")
    write_checkpoint(model, seed=1)
    nodes[1].kill()
    for name in ("This machine could not run its stage", "a is out of the cluster"):
        head.logged(f"{name}.* has changed since the model was opened")
    assert head.cluster()["recoveries"] == 0
    assert parts(tmp_path / "a") == {"layers.1", "layers.2"}


def test_a_node_that_cannot_fetch_for_a_better_plan_keeps_its_stage(cluster, tiny_llama, expected, tmp_path):
    nodes = [cluster.node(name, *ONNX, "--memory", "1GiB", env=own(tmp_path / name)) for name in "ab"]
    assert nodes[1].address
    nodes[1].kill()
    head = cluster.head(nodes, "--model", tiny_llama, *EXACT, "--memory", 0, "--strategy", "ring")
    before = layout(head)
    (folder,) = tmp_path.glob("a/cache/weights/v1/*")
    shutil.rmtree(folder)
    folder.touch()
    nodes[1].start()
    head.logged("A better plan cannot be used yet. a: ")
    assert (complete(head, BODY), layout(head), head.cluster()["recoveries"]) == (expected, before, 0)


def test_the_head_gives_out_only_the_checkpoint(tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    for private in (folder / "notes.txt", tmp_path / "config.json"):
        private.write_text("private")
    weight_server = WeightServer(Checkpoint(str(folder)))
    for file in ("notes.txt", "../config.json", str(tmp_path / "config.json"), ""):
        assert weight_server.piece(pb.Range(file=file, length=4)) == pb.Piece(error="That is not a piece of the model.")
    assert weight_server.piece(pb.Range(file="model.safetensors", length=PIECE_BYTES + 1)).error
    assert weight_server.piece(pb.Range(file="model.safetensors", start=2**63, length=1)).error
    size = (folder / "config.json").stat().st_size
    assert json.loads(weight_server.piece(pb.Range(file="config.json", length=size)).data)["model_type"] == "llama"


class Garbling:
    """A head's stream, which spoils the first pieces that it sends."""

    def __init__(self, spoiled):
        self._spoiled = spoiled

    async def write(self, wanted):
        self._data = bytes(wanted.length)

    async def read(self):
        self._spoiled -= 1
        data = self._data if self._spoiled < 0 else b"\1" + self._data[1:]
        return pb.Piece(data=data, sha256=hashlib.sha256(self._data).digest())


async def test_a_spoiled_piece_is_asked_for_again_but_not_for_ever():
    async def read(spoiled):
        serving = asyncio.create_task((origin := HeadOrigin()).serve(Garbling(spoiled)))
        try:
            return await origin.read("model.safetensors", 0, PIECE_BYTES + 5)
        finally:
            serving.cancel()

    assert await read(2) == bytes(PIECE_BYTES + 5)
    with pytest.raises(NodeError, match="wrong checksum"):
        await read(3)
