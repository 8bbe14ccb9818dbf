"""Each process has a network namespace to itself, and every link is TLS."""

import pytest

from infercore.cluster.net.trust import VARIABLE
from tests.support.checkpoints import write_checkpoint
from tests.support.cluster import DUMMY, await_state, complete_all, interrupted, layout, node_status, requests
from tests.support.processes import STATEFUL, infercore, wait_until

pytestmark = pytest.mark.slow

SLOW = ["--engine-option", "delay=0.001"]
FINDABLE = [*DUMMY, *SLOW, "--discover"]
BODIES = requests(8, 200)


def another_token():
    return {VARIABLE: infercore("token").stdout}


def test_nodes_are_found_whenever_they_start_and_another_cluster_is_ignored(network, cluster, alone):
    stranger = cluster.node("stranger", *FINDABLE, env=another_token(), host=network.host("10.0.0.9"))
    early = cluster.node("a", *FINDABLE, host=network.host("10.0.0.2"))
    assert early.address != stranger.address
    head = cluster.head([], *STATEFUL, "--discover", "--split", "2,3,3", ready=False, host=network.host("10.0.0.1"))
    wait_until(lambda: "Waiting to discover 1 more node for the split." in head.http.get("/health").text)
    cluster.node("b", *FINDABLE, host=network.host("10.0.0.3"))
    wait_until(lambda: layout(head) == [("local", 0, 1), ("a", 2, 4), ("b", 5, 7)])
    assert complete_all(head, BODIES) == alone(BODIES)
    assert [node["name"] for node in head.cluster()["nodes"]] == ["local", "a", "b"]
    early.process.terminate()
    await_state(head, "a", "unknown")  # it withdrew, so it is not waited for


def test_the_fastest_of_several_interfaces_is_used_and_another_when_it_fails(network, cluster, alone):
    # The last address is on a network that the head is not on, as a container bridge's would be.
    host = network.host("10.0.0.2", "10.0.1.2", "172.17.0.1")
    network.throttle("10.0.0.2", "20mbit")
    cluster.node("a", *FINDABLE, host=host)
    both = network.host("10.0.0.1", "10.0.1.1")
    head = cluster.head([], *STATEFUL, *SLOW, "--discover", "--split", "4,4", host=both)
    assert node_status(head, "a")["address"] == "10.0.1.2:7411"
    with interrupted(head, BODIES, alone(BODIES)):
        network.cut("10.0.1.2")
    slow = await_state(head, "a", "active")
    assert slow["address"] == "10.0.0.2:7411"
    assert slow["link_bytes_per_second"] < 5e6


def test_a_node_that_is_plugged_in_after_it_started_is_found(network, cluster):
    node = cluster.node("a", *FINDABLE, host=(laptop := network.host()))
    node.logged("is listening")
    head = cluster.head([], *STATEFUL, "--discover", host=network.host("10.0.0.1"))
    network.plug(laptop, "10.0.0.2")
    assert await_state(head, "a", "spare")["address"] == "10.0.0.2:7411"


def test_answers_outlive_a_partition_and_the_node_returns_when_it_heals(network, cluster, alone):
    nodes = [cluster.node(name, *FINDABLE, host=network.host(f"10.0.0.{i}")) for i, name in enumerate("ab", 2)]
    head = cluster.head([], *STATEFUL, *SLOW, "--discover", "--split", "2,3,3", host=network.host("10.0.0.1"))
    split = layout(head)
    with interrupted(head, BODIES, alone(BODIES)):
        network.cut("10.0.0.2")
    nodes[0].logged("The layers and their caches are freed")
    assert node_status(head, "a")["state"] == "absent"
    network.mend("10.0.0.2")
    wait_until(lambda: layout(head) == split)
    assert complete_all(head, BODIES) == alone(BODIES)


def test_two_nodes_that_lose_only_each_other_are_planned_around(network, cluster, alone):
    nodes = [cluster.node(name, *DUMMY, *SLOW, host=network.host(f"10.0.0.{i}")) for i, name in enumerate("ab", 2)]
    head = cluster.head(nodes, *STATEFUL, "--memory", 0, "--split", "0,4,4", host=network.host("10.0.0.1"))
    with interrupted(head, BODIES, alone(BODIES)):
        network.isolate("10.0.0.2", "10.0.0.3")
    assert len(layout(head)) == 1
    network.isolate("10.0.0.2", "10.0.0.3", on=False)
    wait_until(lambda: layout(head) == [("a", 0, 3), ("b", 4, 7)])


def test_a_node_with_the_wrong_token_is_refused(network, cluster):
    node = cluster.node("a", *DUMMY, env=another_token(), host=network.host("10.0.0.2"))
    head = cluster.head([node], *STATEFUL, "--split", "4,4", ready=False, host=network.host("10.0.0.1"))
    wait_until(lambda: f"It has another {VARIABLE}, so it is refused." in head.http.get("/health").text)
    assert head.http.get("/health").status_code == 503
    assert "Working for" not in node.log.read_text()


def test_weights_on_a_slow_link_are_not_mistaken_for_a_freeze(network, cluster, tmp_path):
    model = write_checkpoint(tmp_path / "model", hidden_size=256, intermediate_size=1024)  # 4 MB a layer
    node = cluster.node(
        "a", "--engine", "onnx", env={"INFERCORE_CACHE_DIR": str(tmp_path)}, host=network.host("10.0.0.2")
    )
    network.throttle("10.0.0.2", "3mbit")
    head = cluster.head([node], "--model", model, "--split", "3,1", host=network.host("10.0.0.1"))
    assert "out of the cluster" not in head.log.read_text()
    assert "a is fetching layers 3 to 3 from the head" in head.log.read_text()
