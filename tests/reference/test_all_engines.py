"""SmolLM2-135M in float32 on MLX, whose CPU backend is slow, and then on four engines in one pipeline."""

import pytest
from transformers import AutoTokenizer

from infercore import LLM, SamplingParams
from tests.support.cluster import Cluster, complete_all, requests
from tests.support.processes import serving
from tests.support.reference import assert_matches, greedy
from tests.support.triton import Triton, export

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_mlx_matches_transformers():
    prompt = AutoTokenizer.from_pretrained(SMOL).encode("The capital of France is")
    with LLM(SMOL, engine="mlx", dtype="float32") as llm:
        (result,) = llm.generate(prompt, SamplingParams(max_tokens=8, temperature=0, logprobs=0, ignore_eos=True))
    assert_matches(result, greedy(SMOL, [prompt], 8)[0])


def test_a_pipeline_of_onnx_torch_mlx_and_triton_gives_the_tokens_of_one_process(tmp_path):
    own, bodies = ["--model", SMOL, "--engine", "onnx", "--dtype", "float32", "--threads", 1], requests(4, 16)
    with serving(*own) as server:
        expected = complete_all(server, bodies)
    with Triton(export(tmp_path, "--model", SMOL, "--layers", "20-29")) as triton, Cluster() as cluster:
        nodes = [cluster.node(engine, "--engine", engine, "--threads", 1) for engine in ("torch", "mlx")]
        head = cluster.head([*nodes, cluster.node("triton", *triton.options)], *own, "--split", "10,7,3,10")
        assert [stage["engine"] for stage in head.cluster()["stages"]] == ["onnx", "torch", "mlx", "triton"]
        assert complete_all(head, bodies) == expected
