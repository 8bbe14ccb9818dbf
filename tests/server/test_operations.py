"""Metrics and logs."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.cluster import Cluster, complete_all, interrupted, requests
from tests.support.processes import STATEFUL, infercore, serving, wait_until

SECRET = "a-very-private-thing"


def scrape(server):
    """By the name and then the labels' values."""
    families = text_string_to_metric_families(server.http.get("/metrics").raise_for_status().text)
    samples = [sample for family in families for sample in family.samples]
    return {" ".join([each.name.removeprefix("infercore_"), *each.labels.values()]): each.value for each in samples}


def test_the_counts_match_the_requests_that_were_made():
    with serving(*STATEFUL, "--engine-option", "delay=0.001", "--max-sequences", 2) as server:
        bodies = [{"prompt": "The same beginning. " * 3 + end, "max_tokens": 10, "n": 2} for end in "abc"]
        usages = [server.http.post("/v1/completions", json=body).json()["usage"] for body in bodies]
        server.http.post("/v1/completions", json={"prompt": ""})
        server.http.get("/nowhere/in/particular")
        expected = {
            "http_requests_total /v1/completions 200": 3,
            "http_requests_total /v1/completions 400": 1,
            "http_requests_total unknown 404": 1,
            "answers_total length": 6,
            "prompt_tokens_total": sum(usage["prompt_tokens"] for usage in usages),
            "cached_tokens_total": sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages),
            "generated_tokens_total": sum(usage["completion_tokens"] for usage in usages),
            "first_token_seconds_count": 6,
            "between_tokens_seconds_count": 6 * 9,
            "between_tokens_seconds_bucket +Inf": 6 * 9,
            "ready": 1,
        }
        metrics = scrape(server)
        assert {name: metrics[name] for name in expected} == expected
        assert min(metrics["cached_tokens_total"], metrics["cache_used_tokens idle"]) > 0
        assert metrics["stage_busy_seconds_total local 0 0"] >= 0.008 * metrics["stage_steps_total local 0 0"] > 0
        with server.http.stream(
            "POST", "/v1/completions", json={"prompt": "a", "max_tokens": 900, "n": 3, "stream": True}
        ):
            wait_until(lambda: (now := scrape(server))["running"] == 2 and now["waiting"] == 1)
        wait_until(lambda: scrape(server)["answers_total cancelled"] == 3)
        assert scrape(server)["cache_used_tokens running"] == 0


@pytest.mark.slow
def test_a_recovery_shows_in_the_metrics_and_in_the_terminal():
    with Cluster() as cluster:
        head, (node,) = cluster.dummies("4,4", delay=0.002)
        expected = complete_all(head, bodies := requests(2, 100))
        assert min(scrape(head)[name] for name in ("stage_busy_seconds_total a 0 4", "link_seconds a 0")) > 0
        rows = [line.split() for line in infercore("status", "--url", head.url).stdout.splitlines()[4:6]]
        assert [(row[0], row[2], row[4], row.count("ms")) for row in rows] == [
            ("local", "dummy", "0-3", 1),
            ("a", "dummy", "4-7", 2),
        ]
        with interrupted(head, bodies, expected):
            node.kill()
        metrics = scrape(head)
        assert [metrics[name] for name in ("recoveries_total", "nodes absent", "generated_tokens_total")] == [1, 1, 400]
        assert "Recovered after" in infercore("status", "--url", f"{head.url}/v1").stdout


@pytest.mark.parametrize("form", ["text", "json"])
def test_the_log_has_each_requests_id_and_no_prompt_or_secret(form):
    arguments = [
        *STATEFUL,
        "--log-format",
        form,
        "--api-key",
        SECRET,
        "--engine-option",
        f"reply={SECRET}",
        "--verbose",
    ]
    with serving(*arguments) as server:
        key = {"authorization": f"Bearer {SECRET}"}
        replies = [
            server.http.post("/v1/completions", json={"prompt": SECRET}, headers=key | {"x-request-id": "mine-1"}),
            server.http.post("/v1/completions", json={"prompt": "a", "top_k": SECRET}, headers=key),
            server.http.post(f"/{SECRET}", headers={"x-api-key": SECRET * 2, "x-request-id": f"{SECRET} !"}),
        ]
        ids = [reply.headers["x-request-id"] for reply in replies]
        server.logged(ids[-1])
        log = server.log.read_text()
    assert ids[0] == "mine-1"
    assert [log.count(f"[{each}]") for each in ids] == [1, 1, 1]
    assert SECRET not in log
    if form == "json":
        entries = {entry.get("request_id"): entry for entry in map(json.loads, log.splitlines())}
        assert [entries[each]["status"] for each in ids] == [200, 400, 401]
        assert entries["mine-1"]["completion_tokens"] == 16


def test_a_json_log_ends_with_its_error_as_json():
    done = infercore("serve", "--port", 0, "--engine", "typo", "--log-format", "json")
    entry = json.loads(done.stderr.splitlines()[-1])
    assert (done.returncode, entry["level"], "typo" in entry["message"]) == (1, "error", True)
