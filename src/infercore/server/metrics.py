"""`GET /metrics`. Each scrape reads the model's status, so the path of a token does nothing for Prometheus."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily as Histogram
from starlette.responses import Response

from infercore.server.routes import Operation, Service

_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_TOTALS = {
    "prompt_tokens": "Tokens of the prompts that have been read",
    "cached_tokens": "Prompt tokens that came from the prefix cache",
    "generated_tokens": "Tokens of answers",
    "drafted_tokens": "Tokens drafted by speculative decoding",
    "accepted_tokens": "Draft tokens that were accepted",
    "preemptions": "Answers that gave up their KV cache, to be replayed",
    "recoveries": "Pipelines that were replaced after a failure",
    "moves": "Answers that went to another replica",
}
_OF_A_MODEL: tuple[tuple[type[Counter | Gauge], str, str], ...] = (
    (Gauge, "loaded", "Whether a model is in memory"),
    (Gauge, "memory_bytes", "A model's share of the pool's memory"),
    (Gauge, "active_requests", "Requests that a model is answering, or that wait for it to load"),
    (Counter, "requests", "Requests for a model"),
    (Counter, "loads", "Times that a model has been loaded"),
)
_DURATIONS = {
    "first_token": "Time to first token, from joining the queue",
    "between_tokens": "Inter-token latency. Tokens that come together share their wait.",
}


@dataclass(frozen=True)
class _Snapshot:
    status: Mapping[str, Any]
    requests: Mapping[tuple[str, int], int]

    def collect(self) -> Iterator[Metric]:
        status, cache = self.status, self.status["cache"]
        yield Gauge("infercore_ready", "Whether requests are accepted", status["waiting_for"] is None)
        yield _by(Counter, "http_requests", "Requests, by their reply", "route status", self.requests)
        yield _by(Counter, "answers", "Answers, by how they ended", "reason", _keyed(status["answers"]))
        yield Gauge("infercore_running", "Answers that are being generated", status["running"])
        yield Gauge("infercore_waiting", "Answers in the queue", status["waiting"])
        for name, meaning in _TOTALS.items():
            yield Counter(f"infercore_{name}", meaning, status[name])
        for name, meaning in _DURATIONS.items():
            bounds = [*(str(float(bound)) for bound in status[name]["bounds"]), "+Inf"]
            buckets = list(zip(bounds, accumulate(status[name]["counts"]), strict=True))
            yield Histogram(f"infercore_{name}_seconds", meaning, buckets, status[name]["seconds"])
        yield Gauge("infercore_cache_capacity_tokens", "Positions that the KV cache can hold", cache["capacity_tokens"])
        used = {(use,): cache[f"{use}_tokens"] for use in ("running", "idle")}
        yield _by(Gauge, "cache_used_tokens", "Positions of running answers, and those kept for reuse", "use", used)
        yield from self._machines()
        yield from self._models()

    def _models(self) -> Iterator[Metric]:
        models = {(each["name"],): each | {"loaded": each["state"] == "loaded"} for each in self.status["models"]}
        for kind, name, meaning in _OF_A_MODEL:
            yield _by(kind, f"model_{name}", meaning, "model", {key: each[name] for key, each in models.items()})

    def _machines(self) -> Iterator[Metric]:
        status = self.status
        stages = {(each["replica"], each["node"], each["start_layer"]): each for each in status["stages"]}
        for name, meaning in (("busy_seconds", "A stage's time at work"), ("steps", "Steps that a stage has run")):
            values = {key: stage[name] for key, stage in stages.items()}
            yield _by(Counter, f"stage_{name}", meaning, "replica node start_layer", values)
        links = {
            (node["replica"], node["name"]): node["link_seconds"] for node in status["nodes"] if "link_seconds" in node
        }
        yield _by(Gauge, "link_seconds", "The delay from the head node to a node, as it joined", "replica node", links)
        for kind, states in (("nodes", "active spare joining absent"), ("replicas", "serving recovering waiting")):
            counts = {state: sum(each["state"] == state for each in status[kind]) for state in states.split()}
            yield _by(Gauge, kind, f"How many {kind} are in each state", "state", _keyed(counts))


def _keyed(values: Mapping[str, float]) -> dict[tuple[str], float]:
    return {(key,): value for key, value in values.items()}


def _by(kind: type[Counter | Gauge], name: str, meaning: str, labels: str, values: Mapping[Any, float]) -> Metric:
    family = kind(f"infercore_{name}", meaning, labels=labels.split())
    for key, value in values.items():
        family.add_metric([*map(str, key)], value)
    return family


async def _metrics(service: Service, _: object) -> Response:
    return Response(generate_latest(_Snapshot(service.pool.status(), service.requests)), media_type=_MEDIA_TYPE)


OPERATIONS = [Operation("GET", "/metrics", "Counts and times, for Prometheus", _metrics, str)]
