"""The installed example as one stage of a cluster. This borrows the support code of infercore's own tests."""

from tests.support.cluster import Cluster, complete_all, requests
from tests.support.processes import serving

MODEL = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--engine", "onnx", "--dtype", "float32", "--threads", 1]


def test_it_serves_a_real_model_beside_the_onnx_engine():
    bodies = requests(2, 12)
    with serving(*MODEL) as server:
        expected = complete_all(server, bodies)
    with Cluster() as cluster:
        head = cluster.head([cluster.node("a", "--engine", "numpy")], *MODEL, "--split", "24,6")
        assert [stage["engine"] for stage in head.cluster()["stages"]] == ["onnx", "numpy"]
        assert complete_all(head, bodies) == expected
