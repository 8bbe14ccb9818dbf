"""SmolLM2-135M in float32, on real nodes with unlike engines."""

import pytest

from tests.support.cluster import Cluster, complete_all, interrupted, layout, requests
from tests.support.processes import serving, wait_until

pytestmark = pytest.mark.slow

MODEL = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--dtype", "float32"]
BODIES = requests(8, 32, prompt="Chapter {}. The lighthouse keeper")


def on(engine):
    return ["--engine", engine, "--device", "cpu", "--threads", 1]


@pytest.fixture(scope="module")
def expected():
    with serving(*MODEL, *on("onnx")) as server:
        answers = [complete_all(server, [body])[0] for body in BODIES]
    assert len(set(answers)) == len(answers)
    return answers


@pytest.mark.parametrize(
    ("engines", "split"),
    [("onnx torch", "15,15"), ("torch onnx", "22,8"), ("torch onnx torch", "1,15,14"), ("onnx torch onnx", "0,15,15")],
)
def test_unlike_nodes_give_the_greedy_and_seeded_answers_of_one_process(expected, engines, split):
    own, *others = engines.split()
    with Cluster() as cluster:
        nodes = [cluster.node(name, *on(engine)) for name, engine in zip("ab", others, strict=False)]
        head = cluster.head(nodes, *MODEL, *on(own), "--split", split)
        assert [stage["engine"] for stage in head.cluster()["stages"]] == engines.split()[split[0] == "0" :]
        assert complete_all(head, BODIES) == expected


@pytest.mark.timeout(900)
def test_eight_answers_outlive_the_death_and_the_freeze_of_each_worker(expected):
    split = [("local", 0, 9), ("a", 10, 19), ("b", 20, 29)]
    with Cluster() as cluster:
        nodes = [cluster.node("a", *on("torch")), cluster.node("b", *on("onnx"))]
        head = cluster.head(nodes, *MODEL, *on("onnx"), "--split", "10,10,10")
        for node in nodes:
            for fault, cure in ((node.kill, node.start), (node.freeze, node.thaw)):
                wait_until(lambda: layout(head) == split)
                with interrupted(head, BODIES, expected):
                    fault()
                cure()
        assert head.cluster()["recoveries"] == 4
