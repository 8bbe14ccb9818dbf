import signal
import time

import pytest

from tests.support.cluster import (
    DUMMY,
    Stream,
    complete_all,
    interrupted,
    layout,
    node_status,
    requests,
)
from tests.support.processes import STATEFUL, wait_until

pytestmark = pytest.mark.slow

SPLIT = [("local", 0, 1), ("a", 2, 4), ("b", 5, 7)]
SLOW = ["--engine-option", "delay=0.001"]
BODIES = requests(8, 200)


@pytest.mark.parametrize("victim", [0, 1], ids=["middle", "last"])
def test_answers_outlive_a_killed_node_and_the_split_returns_with_it(cluster, alone, victim):
    head, nodes = cluster.dummies("2,3,3")
    expected, node = alone(BODIES), nodes[victim]
    with interrupted(head, BODIES, expected):
        node.kill()
    assert node.name not in [name for name, _, _ in layout(head)]
    assert node_status(head, node.name)["state"] == "absent"
    node.start()
    wait_until(lambda: layout(head) == SPLIT)
    assert complete_all(head, BODIES) == expected
    assert head.cluster()["recoveries"] == 1


def test_streams_are_kept_alive_while_a_frozen_node_is_found_out(cluster, alone):
    head, (first, _) = cluster.dummies("0,4,4")
    with interrupted(head, BODIES, alone(BODIES)) as streams:
        first.freeze()
    assert all(stream.comments for stream in streams)
    assert node_status(head, "a")["reason"] == "It does not answer."
    first.thaw()
    wait_until(lambda: layout(head) == [("a", 0, 3), ("b", 4, 7)])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_node_that_is_stopped_says_goodbye(cluster, alone, number):
    head, (node,) = cluster.dummies("4,4")
    with interrupted(head, BODIES, alone(BODIES)):
        node.process.send_signal(number)
    assert node.process.wait() == 0
    head.logged("a is out of the cluster. It has left.")


def test_answers_wait_for_a_node_that_the_model_needs_and_new_requests_do_not(cluster, alone):
    node = cluster.node("a", *DUMMY, *SLOW, "--memory", "5MiB")
    head = cluster.head([node], *STATEFUL, *SLOW, "--memory", "5MiB")
    with interrupted(head, BODIES, alone(BODIES)) as streams:
        node.kill()
        wait_until(lambda: all(stream.comments > 1 for stream in streams))
        for response in (head.http.get("/health"), head.http.post("/v1/completions", json=BODIES[0])):
            assert response.status_code == 503
            assert "does not fit, by 3.0 MiB" in response.text
            assert "Waiting for a" in response.text
        node.start()
    assert head.http.get("/health").is_success


@pytest.mark.parametrize(("limit", "message"), [(1, "has not recovered within the limit of 1 s"), (120, "shut down")])
def test_the_wait_for_a_needed_node_ends_at_the_timeout_or_with_the_server(cluster, limit, message):
    node = cluster.node("a", *DUMMY, *SLOW, "--memory", "5MiB")
    timeouts = ["--recovery-timeout", limit, "--shutdown-timeout", 0]
    head = cluster.head([node], *STATEFUL, *SLOW, "--memory", "5MiB", *timeouts)
    stream = Stream(head, requests(1, 30_000)[0])
    wait_until(lambda: stream.pieces)
    node.kill()
    wait_until(lambda: "does not fit" in head.http.get("/health").text)
    if message == "shut down":
        head.process.terminate()
    stream.thread.join()
    assert message in stream.error


@pytest.mark.parametrize("returns", [True, False])
def test_an_answer_that_outgrows_what_is_left_waits_for_the_node_while_others_are_served(cluster, alone, returns):
    node = cluster.node("a", *DUMMY, *SLOW)
    small = ["--engine-option", "kv_tokens=100", "--recovery-timeout", 120 if returns else 1]
    head = cluster.head([node], *STATEFUL, *small, "--split", "0,8")
    stream = Stream(head, body := requests(1, 300, prompt="long " * 30)[0])
    wait_until(lambda: stream.pieces)
    node.kill()
    wait_until(lambda: layout(head) == [("local", 0, 7)])
    assert complete_all(head, requests(2, 10)) == alone(requests(2, 10))
    if returns:
        node.start()
        assert [stream.result()] == alone([body])
    else:
        stream.thread.join()
        assert "outgrown the 100 tokens" in stream.error


def test_answers_outlive_the_heads_own_sleep_though_every_node_is_needed(cluster, alone):
    node = cluster.node("a", *DUMMY, *SLOW, "--memory", "5MiB")
    head = cluster.head([node], *STATEFUL, *SLOW, "--memory", "5MiB")
    with interrupted(head, BODIES, alone(BODIES)):
        head.process.send_signal(signal.SIGSTOP)
        node.logged("No longer working")
        head.process.send_signal(signal.SIGCONT)


def test_a_spare_loads_ahead_of_need_and_takes_over(cluster, alone):
    nodes = [cluster.node(name, *DUMMY, *SLOW, "--memory", "5MiB") for name in "ab"]
    head = cluster.head(nodes, *STATEFUL, *SLOW, "--memory", "5MiB", "--split", "4,4")
    nodes[1].logged("Now loading layers")
    assert node_status(head, "b")["state"] == "spare"
    with interrupted(head, BODIES, alone(BODIES)):
        nodes[0].kill()
    assert [name for name, _, _ in layout(head)] == ["local", "b"]


def test_a_recovery_that_takes_too_long_ends_the_answers_at_the_stated_limit(cluster):
    head, (first, second) = cluster.dummies("0,4,4", "--memory", 0, "--recovery-timeout", 0.5)
    stream = Stream(head, requests(1, 30_000)[0])
    wait_until(lambda: stream.pieces)
    second.freeze()  # it is asked to take over before it is found out
    first.kill()
    stream.thread.join()
    assert stream.error == "The cluster has not recovered within the limit of 0.5 s."
    second.thaw()
    wait_until(lambda: head.http.get("/health").is_success)


def test_a_better_node_is_not_used_until_live_answers_have_ended(cluster, alone):
    fast = cluster.node("fast")
    assert fast.address
    fast.kill()
    head = cluster.head([fast], *STATEFUL, "--engine-option", "delay=0.002")
    (body,) = requests(1, 30_000)
    with head.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        lines = (line for line in response.iter_lines() if line)
        next(lines)
        fast.start()
        fast.logged("Now loading layers 0 to 7")
        time.sleep(1)  # for a change that must not come
        assert layout(head) == [("local", 0, 7)]
    wait_until(lambda: layout(head) == [("fast", 0, 7)])
    assert complete_all(head, BODIES) == alone(BODIES)
    assert head.cluster()["recoveries"] == 0


def test_nodes_free_their_caches_when_the_head_dies_and_then_serve_another(cluster, alone):
    first, nodes = cluster.dummies("2,3,3")
    stream = Stream(first, requests(1, 30_000)[0])
    wait_until(lambda: stream.pieces)
    second = cluster.head(nodes, *STATEFUL, "--split", "0,1,7", ready=False)
    wait_until(lambda: "It is working for another head" in second.http.get("/health").text)
    first.process.kill()
    stream.thread.join()
    assert not stream.is_whole
    for node in nodes:
        node.logged("The layers and their caches are freed")
    second.logged("Serving on")
    assert complete_all(second, BODIES) == alone(BODIES)


def test_a_head_stops_while_a_node_is_frozen(cluster):
    head, (node,) = cluster.dummies("4,4", "--shutdown-timeout", 0)
    stream = Stream(head, requests(1, 30_000)[0])
    wait_until(lambda: stream.pieces)
    node.freeze()
    head.process.terminate()
    assert head.process.wait() == 0
    stream.thread.join()
    assert "shut down" in stream.error
