import pytest

from tests.support.cluster import DUMMY, Stream, await_state, complete, complete_all, layout, requests
from tests.support.processes import STATEFUL, infercore, wait_until

pytestmark = pytest.mark.slow

BODIES = [*requests(14, 40), *requests(2, 10, prompt="{} goes in chunks: " + "x" * 3000)]


@pytest.mark.parametrize("split", ["1,7", "0,8", "0,3,5", "2,1,4,1", "3,0,5"])
def test_any_split_gives_the_answers_of_one_process(cluster, alone, split):
    head, _ = cluster.dummies(split, delay=0)
    assert [end - start + 1 for _, start, end in layout(head)] == [int(n) for n in split.split(",") if n != "0"]
    assert complete_all(head, BODIES) == complete_all(head, BODIES) == alone(BODIES)


def test_an_engine_with_only_the_four_methods_works_in_a_cluster(cluster):
    head = cluster.head([cluster.node("a")], *DUMMY, "--split", "4,4")
    expected = infercore("run", "--raw", "hi", *DUMMY).stdout
    assert complete(head, {"prompt": "hi", "max_tokens": 100}) == expected.removesuffix("\n") != ""


def test_a_head_may_start_first_and_says_what_it_waits_for(cluster):
    node = cluster.node("a")
    address = node.address
    node.kill()
    head = cluster.head([node], *STATEFUL, "--split", "4,4", ready=False)
    wait_until(lambda: f"Waiting for {address}. Nothing is listening there." in head.http.get("/health").text)
    assert head.http.post("/v1/completions", json=BODIES[0]).status_code == 503
    assert head.cluster()["state"] == "waiting"
    node.start()
    wait_until(lambda: head.http.get("/health").is_success)
    assert layout(head) == [("local", 0, 3), ("a", 4, 7)]


def test_a_node_that_would_only_slow_the_answer_stays_a_spare(cluster):
    head = cluster.head([cluster.node("a")], *STATEFUL)
    await_state(head, "a", "spare")
    assert layout(head) == [("local", 0, 7)]


@pytest.mark.parametrize("strategy", ["throughput", "ring"])
def test_the_other_strategies_share_the_layers_out(cluster, alone, strategy):
    alike = ["--engine-option", "delay=0.002", "--memory", "64MiB"]
    head = cluster.head([cluster.node("a", *DUMMY, *alike)], *STATEFUL, *alike, "--strategy", strategy)
    assert layout(head) == [("local", 0, 3), ("a", 4, 7)]
    assert complete_all(head, BODIES) == alone(BODIES)


def test_nodes_with_one_name_are_told_apart(cluster):
    head = cluster.head([cluster.node("twin"), cluster.node("twin")], *STATEFUL, "--split", "0,4,4")
    first, second = sorted(name for name, _, _ in layout(head))
    assert first == "twin"
    assert second.startswith("twin#")


def test_a_hang_up_frees_the_cache_on_every_stage(cluster):
    head, _ = cluster.dummies("2,3,3")

    def cached():
        return [stage["cached_sequences"] for stage in head.cluster()["stages"]]

    with head.http.stream("POST", "/v1/completions", json=requests(1, 30_000)[0] | {"stream": True}):
        wait_until(lambda: cached() == [1, 1, 1])
    wait_until(lambda: cached() == [0, 0, 0])
    assert head.cluster()["running"] == 0


def test_the_stage_with_the_least_cache_sets_the_limit_and_preemption_changes_nothing(cluster, alone):
    small = cluster.node("small", *DUMMY, "--engine-option", "kv_tokens=100")
    head = cluster.head([small], *STATEFUL, "--split", "4,4")
    bodies = requests(8, 60)
    assert [stream.result() for stream in [Stream(head, body) for body in bodies]] == alone(bodies)
    assert head.cluster()["preemptions"] > 0
    assert head.http.post("/v1/completions", json={"prompt": "x" * 200}).status_code == 400
