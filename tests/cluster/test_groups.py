"""Tensor parallelism, on real processes and over TLS."""

import re

import psutil
import pytest

from infercore import LLM, ConfigError
from infercore.cluster.net.trust import VARIABLE, new_token
from tests.cluster.test_plan import rows
from tests.support.checkpoints import write_checkpoint
from tests.support.cluster import DUMMY, WIDE, await_state, complete, complete_all, groups, interrupted, peers, requests
from tests.support.processes import error_of, infercore, serving, wait_until

pytestmark = pytest.mark.slow

NATIVE = ["--engine", "native", "--threads", 1]
SLOW = ["--engine-option", "delay=0.004"]


@pytest.fixture(autouse=True)
def _token(monkeypatch):
    monkeypatch.setenv(VARIABLE, new_token())


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    """A model in float32, some long answers, and those of one process."""
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), num_attention_heads=8, num_key_value_heads=4)
    model, bodies = ["--model", folder, "--dtype", "float32", *NATIVE], requests(4, 600)
    with serving(*model) as server:
        return model, bodies, complete_all(server, bodies)


def dummies(cluster, names):
    return [cluster.node(name, *DUMMY, *SLOW) for name in names]


def shares(head):
    return [member["share"] for member in head.cluster()["stages"][0]["group"]]


@pytest.mark.parametrize("split", ["1,1", "1,3", "1,1,1", "4,1,2"])
def test_a_group_gives_the_tokens_of_one_process_through_a_kill_and_a_freeze(cluster, single, split):
    (model, bodies, expected), given = single, [int(share) for share in split.split(",")]
    nodes = [cluster.node(name, *NATIVE) for name in "ab"[: len(given) - 1]]
    head = cluster.head(nodes, *model, "--tensor-parallel", len(given), "--tensor-split", split)
    whole = [["local", *(node.name for node in nodes)]]
    assert (groups(head), shares(head)) == (whole, [share / sum(given) for share in given])
    assert complete_all(head, bodies) == expected
    with interrupted(head, bodies, expected):
        nodes[0].kill()
    assert groups(head) == [[name for name in whole[0] if name != "a"]]
    nodes[0].start()
    wait_until(lambda: groups(head) == whole)
    with interrupted(head, bodies, expected):
        nodes[-1].freeze()
    assert groups(head) == [whole[0][:-1]]


def test_a_group_reuses_prefixes_speculates_and_applies_controls_as_one_process_does(cluster, single):
    model, *_ = single
    plain = {"prompt": "one two three " * 30, "max_tokens": 60, "temperature": 0, "ignore_eos": True}
    steered = plain | {"temperature": 1, "seed": 2, "repetition_penalty": 1.2, "logit_bias": {"9": 3}}
    bodies = plain, plain, steered, plain | {"logit_bias": {"9": 100}}
    with serving(*model, "--no-speculate") as server:
        expected = [complete(server, body) for body in bodies]
    head = cluster.head([cluster.node("a", *NATIVE)], *model, "--tensor-parallel", 2)
    assert [complete(head, body) for body in bodies] == expected
    status = head.cluster()
    assert status["cached_tokens"] > 0
    assert status["accepted_tokens"] > 0


def test_groups_are_stages_of_a_pipeline_whose_leaders_may_freeze_too(cluster, alone):
    nodes, bodies = dummies(cluster, "abcd"), requests(4, 60)
    head = cluster.head(nodes, *WIDE, *SLOW, "--tensor-parallel", 2, "--split", "3,3,2")
    assert groups(head) == [["local", "a"], ["b", "c"], ["d"]]
    assert "a      active  dummy   -       0-2 (50%)" in infercore("status", "--url", head.url).stdout
    with interrupted(head, bodies, alone(bodies)):
        nodes[1].freeze()
    nodes[1].thaw()
    wait_until(lambda: groups(head) == [["local", "a"], ["b", "c"], ["d"]])


def test_each_replica_has_its_own_group(cluster, alone):
    head = cluster.head(dummies(cluster, "abc"), *WIDE, *SLOW, "--tensor-parallel", 2, "--replicas", 2)
    wait_until(lambda: groups(head) == [["local", "a"], ["b", "c"]])
    assert complete_all(head, bodies := requests(6, 20)) == alone(bodies)
    assert all(stage["steps"] for stage in head.cluster()["stages"])


def test_a_cut_between_two_members_that_the_head_node_still_reaches_is_found(cluster, network, alone):
    hosts = {"a": "10.0.0.2", "b": "10.0.0.3"}
    nodes = [cluster.node(name, *DUMMY, *SLOW, host=network.host(address)) for name, address in hosts.items()]
    head = cluster.head(nodes, *WIDE, *SLOW, "--tensor-parallel", 3, host=network.host("10.0.0.1"))
    with interrupted(head, bodies := requests(4, 100), alone(bodies)):
        network.isolate(*hosts.values())
    (members,) = groups(head)  # a pair, or one machine if a busy host makes that seem faster
    assert not {"a", "b"} <= set(members)
    await_state(head, "a", "active", "spare")


def test_latency_chooses_a_group_by_the_measured_link_and_plan_shows_it(cluster, network):
    slow = ["--engine-option", "delay=0.05"]
    node, host = cluster.node("a", *DUMMY, *slow, host=network.host("10.0.0.2")), network.host("10.0.0.1")

    def plan(*more):
        done = infercore("plan", *WIDE, *slow, *peers([node]), *more, host=host)
        return [row["LAYERS"] for row in rows(done).values()], float(re.search(r"Predicted: (\S+)", done.stdout)[1])

    (layers, speed), (ruled_out, slower) = plan(), plan("--tensor-parallel", 1)
    assert (layers, ruled_out) == (["0-7 (50%)"] * 2, ["0-7", "spare"])
    assert slower < speed <= 2 * slower
    assert groups(cluster.head([node], *WIDE, *slow, host=host)) == [["local", "a"]]


def test_a_group_of_unlike_engines_is_explained(cluster, tiny_llama):
    node = cluster.node("a", "--engine", "onnx")
    done = infercore("plan", "--model", tiny_llama, *NATIVE, *peers([node]), "--tensor-parallel", 2)
    assert "local has native, a has onnx" in error_of(done)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel": 0}, "from 1 to 64"),
        ({"tensor_parallel": 2}, "Give the others with --peer"),
        ({"tensor_parallel": 2, "engine": "onnx"}, "onnx engine has no tensor parallelism"),
        ({"tensor_parallel": 3, "peers": ["127.0.0.1:1"]}, "needs 3 machines, and there are 2"),
        ({"tensor_parallel": 2, "peers": ["127.0.0.1:1"], "split": [2, 2]}, "one count for each group"),
        ({"tensor_parallel": 2, "tensor_split": [1, 0]}, "from 1 to 1000"),
        ({"tensor_split": [1, 1]}, "one share for each member"),
    ],
)
def test_what_cannot_be_a_group_is_refused_at_once(tiny_llama, options, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny_llama, **{"engine": "native"} | options)


def test_torchs_members_on_one_machine_outlive_a_kill_and_a_freeze_and_end_with_the_server(cluster, single):
    (model, bodies, _), options = single, ["--engine", "torch", "--device", "cpu"]
    bodies = [body | {"max_tokens": 60} for body in bodies]
    with serving(*model) as server:
        expected = complete_all(server, bodies)
    head = cluster.head([], *model, *options, "--tensor-parallel", 2)
    for strike in (psutil.Process.kill, psutil.Process.suspend):
        wait_until(lambda: groups(head) == [["local", "cpu:1"]])
        (member,) = psutil.Process(head.process.pid).children()
        with interrupted(head, bodies, expected):
            strike(member)
        assert groups(head) == [["local"]]
    member.resume()
    head.process.kill()
    wait_until(lambda: not member.is_running() or member.status() == psutil.STATUS_ZOMBIE)
