"""What a node refuses, asked through its own calls."""

from contextlib import asynccontextmanager

import pytest

from infercore import ConfigError
from infercore.cluster.errors import LinkError, NodeError
from infercore.cluster.net.addresses import Address
from infercore.cluster.net.dialing import Dialer
from infercore.cluster.net.transport import explained
from infercore.cluster.net.trust import VARIABLE, Trust, new_token
from infercore.cluster.wire import facts
from infercore.cluster.wire import node_pb2 as pb
from tests.support.cluster import DUMMY, Cluster
from tests.support.processes import STATEFUL, error_of, infercore

TOKEN = new_token()
GREETING = facts.greeting("test")


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with Cluster() as cluster:
        cache = tmp_path_factory.mktemp("node") / "cache"
        started = cluster.node("a", "--engine", "onnx", env={VARIABLE: TOKEN, "INFERCORE_CACHE_DIR": str(cache)})
        started.cache = cache
        yield started


@asynccontextmanager
async def calling(node, token=TOKEN, greeting=GREETING):
    connection = await Dialer(greeting, token and Trust(token)).connect(Address.parse(node.address))
    try:
        with explained():
            yield connection.stub
    finally:
        await connection.close()


def job(folder, **changes):
    checkpoint = pb.Checkpoint(revision="a" * 40, config=(folder / "config.json").read_bytes())
    fields = {"head": GREETING, "model": "tiny", "checkpoint": checkpoint, "max_context": 64, "max_sequences": 1}
    merged = pb.Job(**fields)
    merged.MergeFrom(pb.Job(**changes))
    return merged


@pytest.mark.parametrize("token", [new_token(), None], ids=["another", "none"])
async def test_a_caller_without_the_token_gets_nothing(node, token):
    with pytest.raises(LinkError):
        async with calling(node, token):
            pass


async def test_a_node_without_the_token_is_not_trusted(cluster):
    with pytest.raises(LinkError, match=f"It has no {VARIABLE}"):
        async with calling(cluster.node("open")):
            pass


async def test_another_protocol_is_refused_by_both_ends_naming_both(node, tiny_llama):
    later, both = pb.Greeting(protocol=99, version="9.9"), rf"protocol {facts.PROTOCOL} .* protocol 99 \(infercore 9.9"
    with pytest.raises(NodeError, match=both):
        async with calling(node, greeting=later):
            pass
    with pytest.raises(NodeError, match=both):
        async with calling(node) as stub:
            await stub.Describe(job(tiny_llama, head=later))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": "bfloat16"}, "bfloat16"),
        ({"max_context": 10**6}, "cannot have 1 sequences of 1000000 tokens"),
        ({"checkpoint": pb.Checkpoint(config=b'{"model_type": "mamba"}', revision="b" * 40)}, "mamba"),
        ({"checkpoint": pb.Checkpoint(revision="../../elsewhere")}, "not a revision"),
        ({"checkpoint": pb.Checkpoint(repository="../../elsewhere")}, "not a revision or a Hugging Face id"),
        ({"checkpoint": pb.Checkpoint(config=bytes(2**20 + 1))}, "larger than the limit"),
    ],
)
async def test_a_job_that_the_node_cannot_do_is_refused_with_the_reason(node, tiny_llama, changes, message):
    with pytest.raises(NodeError, match=message):
        async with calling(node) as stub:
            await stub.Describe(job(tiny_llama, **changes))


async def test_a_path_from_the_head_is_only_a_label(node, tiny_llama):
    with pytest.raises(NodeError, match="cannot run"):
        async with calling(node) as stub:
            await stub.Describe(pb.Job(head=GREETING, model=str(tiny_llama), max_context=64, max_sequences=1))
    async with calling(node) as stub:
        assert (await stub.Describe(job(tiny_llama, model="../../../escaped"))).engine == "onnx"
    assert [path.parent.name for path in node.cache.parent.rglob("escaped*")] == ["v1"]


async def test_only_the_head_that_holds_a_node_can_give_it_orders(node, tiny_llama):
    async with calling(node) as stub:
        link = stub.Attach(metadata=[(facts.SESSION_KEY, "mine")])
        await link.write(pb.ToNode(job=job(tiny_llama)))
        assert (await link.read()).offer.memory > 0
        for key, layers, message in (("other", 1, "not working for this head"), ("mine", 4, "layer")):
            with pytest.raises(NodeError, match=message), explained():
                await stub.Load(pb.Layers(end=layers), metadata=[(facts.SESSION_KEY, key)])
    node.logged("No longer working for test")


def test_a_token_is_new_each_time_and_its_copies_agree():
    first, second = infercore("token").stdout, infercore("token").stdout
    assert Trust(first).cluster_id == Trust(f" {first.strip()}").cluster_id != Trust(second).cluster_id


def test_a_released_token_keeps_its_meaning():
    assert Trust("ic1-aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaagm2d2").cluster_id == "fd88129edb840deb"


@pytest.mark.parametrize(
    "token", ["", "hunter2", TOKEN[:-1], TOKEN[:10] + "ab"[TOKEN[10] == "a"] + TOKEN[11:], "é"], ids=range(5)
)
def test_a_password_or_a_damaged_token_is_refused(token):
    with pytest.raises(ConfigError, match="not a whole token"):
        Trust(token)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["node", *DUMMY, "--listen", "0.0.0.0:0"], "Without a token, a node listens only on loopback"),
        (["node", *DUMMY, "--discover"], "needs a token"),
        (["node", *DUMMY, "--listen", "a b"], "is not an address"),
        (["node", *DUMMY, "--name", "two\nlines"], "printable"),
        (["node", "--engine", "typo"], "typo"),
        (["serve", *STATEFUL, "--port", 0, "--discover"], "needs a token"),
        (["serve", *STATEFUL, "--port", 0, "--peer", "10.0.0.2"], "needs a token"),
        (["serve", *STATEFUL, "--port", 0, "--peer", "127.0.0.1:70000"], "is not an address"),
        (["serve", *STATEFUL, "--port", 0, "--peer", "127.0.0.1", "--split", "2,2,4"], "has 3 counts"),
        (["serve", *STATEFUL, "--port", 0, "--peer", "127.0.0.1", "--split", "2,2"], "8"),
        (["serve", *STATEFUL, "--port", 0, "--peer", "127.0.0.1", "--strategy", "typo"], "latency"),
    ],
)
def test_a_mistake_gives_one_message(network, monkeypatch, arguments, message):
    monkeypatch.delenv(VARIABLE)
    assert message in error_of(infercore(*arguments, host=network.host()))  # so that a broken guard reaches nothing


def test_a_port_in_use_gives_one_message(node):
    assert "The port is in use" in error_of(infercore("node", *DUMMY, "--listen", node.address))
