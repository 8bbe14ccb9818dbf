"""On a real Ray cluster of two workers with two CPUs each. Each test leaves it so."""

import signal
import sys

import pytest

from tests.support.cluster import complete_all, groups, layout, requests, streamed_through
from tests.support.processes import STATEFUL, error_of, infercore, serving, wait_until
from tests.support.raylets import LAUNCH, Ray

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has network namespaces."),
]

SLOW = [*STATEFUL, "--engine-option", "delay=0.002"]
BODIES = requests(4, 150)


@pytest.fixture(scope="module")
def cluster():
    with Ray() as started:
        for _ in range(2):
            started.add(2)
        yield started


@pytest.fixture
def ray(cluster):
    yield cluster
    wait_until(lambda: not cluster.actors())  # each head here ends by SIGKILL, unless its test says otherwise


@pytest.fixture(scope="module")
def expected():
    with serving(*STATEFUL) as server:
        return complete_all(server, BODIES)


def refusal(ray, *arguments):
    return error_of(infercore("serve", "--port", 0, *STATEFUL, *LAUNCH, *arguments, env=ray.env, host=ray.host))


def test_a_real_model_over_two_actors_gives_the_tokens_of_one_process(ray):
    model = [
        "--model",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "--dtype",
        "float32",
        "--engine",
        "native",
        "--threads",
        1,
    ]
    bodies = requests(4, 24, prompt="Chapter {}. The lighthouse keeper")
    with serving(*model) as server:
        alone = complete_all(server, bodies)
    with ray.serving(*model, "--nodes", 2) as head:
        assert [stage[1:] for stage in layout(head)] == [(0, 14), (15, 29)]
        assert [len(raylet.actors()) for raylet in ray.raylets if raylet.actors()] == [1, 1]
        assert complete_all(head, bodies) == alone
        head.process.send_signal(signal.SIGTERM)
        assert head.process.wait(60) == 0
        assert "ic1-" not in head.log.read_text()


def test_two_actors_are_a_group_that_outlives_a_kill(ray, expected):
    with ray.serving(*SLOW, "--model", "dummy-wide", "--tensor-parallel", 2) as head:
        assert list(map(len, groups(head))) == [2]
        with streamed_through(head, BODIES, expected):
            ray.actors()[0].kill()
        wait_until(lambda: list(map(len, groups(head))) == [2])
        assert complete_all(head, BODIES) == expected


def test_answers_wait_for_the_only_actor_to_be_restarted(ray, expected):
    with ray.serving(*SLOW) as head, streamed_through(head, BODIES, expected):
        (actor,) = ray.actors()
        actor.kill()


def test_a_killed_actor_and_a_removed_machine_lose_no_answer_and_the_replicas_return(ray, expected):
    def is_whole():
        return [stage[1:] for stage in layout(head)] == [(0, 3), (4, 7)] * 2

    with ray.serving(*SLOW, "--nodes", 2, "--replicas", 2, "--launcher-option", "placement=strict_pack") as head:
        wait_until(is_whole)
        with streamed_through(head, BODIES, expected):
            ray.actors()[0].kill()
        assert head.cluster()["moves"] == 2
        wait_until(is_whole)
        with streamed_through(head, BODIES, expected):
            ray.raylets[-1].kill()
        assert (head.cluster()["moves"], len(layout(head)), head.http.get("/health").status_code) == (4, 2, 200)
        added = ray.add(2)
        wait_until(is_whole)
        assert sum(node.endswith(added.ip) for node, _, _ in layout(head)) == 2
        assert complete_all(head, BODIES) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--nodes", 3, "--replicas", 2], "no room for 6 nodes. They need 6 CPU, and it has 4 CPU, with 4 CPU free."),
        (
            ["--launcher-option", "gpus=1", "--threads", 3],
            "largest machine has 2 CPU. They need 1 GPU, and it has 0 GPU",
        ),
    ],
)
def test_a_cluster_that_is_too_small_says_what_is_missing(ray, arguments, message):
    assert message in refusal(ray, *arguments, "--launcher-option", "wait=1")


def test_a_worker_says_what_it_lacks(ray, tmp_path):
    for module, message in (("infercore_dummy", "plugin dummy failed to load"), ("infercore", "lacks infercore")):
        (folder := tmp_path / module).mkdir()
        (folder / "sitecustomize.py").write_text(f"import sys; sys.modules.update({module}=None, infercore_ray=None)")
        bare = ray.add(1, '--resources={"' + module + '": 1}', env={"PYTHONPATH": str(folder)})
        said = refusal(ray, "--launcher-option", f"resources={module}:1")
        bare.kill()
        assert bare.ip in said
        assert message in said


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("address=10.7.0.1:1", "There is no Ray cluster at 10.7.0.1:1 (Connection refused)"),
        ("address=local", "it is not auto, HOST:PORT or ray://HOST:PORT"),
        ("cpus=many", "cpus takes numbers"),
        ("placement=anywhere", "one of spread, pack"),
    ],
)
def test_a_mistaken_option_gives_one_message(ray, option, message):
    assert message in refusal(ray, "--launcher-option", option)
