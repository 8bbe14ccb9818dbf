import pytest

from tests.support.cluster import DUMMY, complete, interrupted
from tests.support.processes import STATEFUL

pytestmark = pytest.mark.slow

PLUGIN = """
import infercore

def copy(logits, tokens, prompt_length, _):
    logits[tokens[-prompt_length]] += 1000
    return logits

@infercore.hookimpl
def infercore_logit_processors():
    return [infercore.LogitProcessor("copy", copy)]
"""
CONTROLS = [
    {"repetition_penalty": 1.5, "frequency_penalty": 0.2, "logit_bias": {"97": 1}},
    {"dry_multiplier": 2, "dry_allowed_length": 1, "bad_words": ["th", "e"]},
    {"regex": "([a-f]{3}-){100}"},
]


def test_steered_answers_are_those_of_one_process_even_if_the_last_stage_dies(cluster, alone):
    bodies = [{"prompt": "Story", "max_tokens": 150, "seed": 1, **each} for each in CONTROLS]
    head, (node,) = cluster.dummies("4,4")
    with interrupted(head, bodies, alone(bodies)):
        node.kill()


def test_a_processor_runs_on_the_last_node_and_is_refused_early_if_that_lacks_it(cluster, tmp_path):
    (tmp_path / "copier.py").write_text(PLUGIN)
    (record := tmp_path / "copier-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: copier\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[infercore]\ncopier = copier\n")
    env, body = {"PYTHONPATH": str(tmp_path)}, {"prompt": "abc", "max_tokens": 7, "logit_processors": {"copy": 0}}
    able, unable = cluster.node("able", *DUMMY, env=env), cluster.node("unable")
    assert complete(cluster.head([able], *STATEFUL, "--split", "4,4", env=env), body) == "abcabca"
    refusal = cluster.head([unable], *STATEFUL, "--split", "4,4", env=env).http.post("/v1/completions", json=body)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "logit_processors")


def test_drafted_answers_are_those_of_one_process_even_if_the_last_stage_dies(cluster):
    model, slow = ["--engine", "dummy", "--model", "dummy-deep"], ["--engine-option", "delay=0.001"]
    reply = ["--engine-option", f"reply={(text := 'Round and round it goes. ' * 30)}"]
    node = cluster.node("a", *DUMMY, *slow, *reply)
    head = cluster.head([node], *model, *slow, *reply, "--split", "16,16", "--draft-model", "dummy-stateful")
    with interrupted(head, [{"prompt": "Go", "max_tokens": 999}] * 2, [text] * 2):
        node.kill()
    assert head.cluster()["accepted_tokens"] > len(text)
