"""What `GET /cluster` says, put together from each replica's account of itself."""

import time
from typing import Any

import psutil

from infercore.engine import machine
from infercore.frontend.meter import BOUNDS_S, Durations, Meter
from infercore.llm.loaded import LoadedModel
from infercore.llm.options import Options
from infercore.runtime.events import counted, listed
from infercore.runtime.stage import LOCAL

_COUNTS = ("running", "waiting", "recoveries", "preemptions", "drafted_tokens", "accepted_tokens")
_CACHE = ("capacity_tokens", "running_tokens", "idle_tokens")
_STATES = ("serving", "recovering", "waiting")  # the best first
_SLOWER_BY, _STEPS_TO_JUDGE = 1.3, 32  # equal machines differ by less, once their first steps are behind them


def alone(model: LoadedModel | None, options: Options, waiting_for: str | None) -> dict[str, Any]:
    """Describe the one replica of a model in this process. Its stages share the process's memory."""
    status = model.fleet.drivers[0].status() if model else {}
    stages, taken = status.get("stages", []), psutil.Process().memory_info().rss
    node = {
        "name": LOCAL,
        "state": "active",
        "memory_bytes": options.device_config.memory or taken + machine.free_memory(),
    }
    for stage in stages:
        stage["memory_bytes"] = taken // len(stages)
        node = {"engine": stage["engine"], "device": stage["device"]} | node
    return status | {"state": "waiting" if waiting_for else "serving", "waiting_for": waiting_for, "nodes": [node]}


def combined(replicas: list[dict[str, Any]], waiting_for: str | None, meter: Meter) -> dict[str, Any]:
    def of_all(name: str) -> list[dict[str, Any]]:
        return [item | {"replica": index} for index, each in enumerate(replicas) for item in each.get(name, ())]

    for each in replicas:
        _mark_slowest(each.get("stages", []))
    return {
        "time": time.time(),
        "started_at": meter.started_at,
        "state": "waiting" if waiting_for else min((each["state"] for each in replicas), key=_STATES.index),
        "waiting_for": waiting_for,
        "trouble": _trouble(replicas),
        "replicas": [
            {name: each[name] for name in ("state", "waiting_for")}
            | {name: each.get(name, 0) for name in ("running", "waiting", "recoveries")}
            for each in replicas
        ],
        "stages": of_all("stages"),
        "nodes": of_all("nodes"),
        "events": sorted(of_all("events"), key=lambda event: event["time"]),
        **{name: sum(each.get(name, 0) for each in replicas) for name in _COUNTS},
        "cache": {name: sum(each["cache"][name] for each in replicas if "cache" in each) for name in _CACHE},
        "prompt_tokens": meter.prompt_tokens,
        "cached_tokens": meter.cached_tokens,
        "generated_tokens": meter.generated_tokens,
        "answers": {reason: meter.endings[reason] for reason in ("stop", "length", "tool_calls", "cancelled", "error")},
        "first_token": _histogram(meter.first_token),
        "between_tokens": _histogram(meter.between_tokens),
    }


def _trouble(replicas: list[dict[str, Any]]) -> str | None:
    """Say in one line which replicas and nodes are out, which `state` does not while any replica serves."""
    sentences = []
    if len(replicas) > 1 and (out := sum(each["state"] != "serving" for each in replicas)):
        sentences.append(f"{out} of {len(replicas)} replicas {'is' if out == 1 else 'are'} not serving.")
    if missing := [label for each in replicas for label in each.get("missing", ())]:
        subject = f"{counted(len(missing), 'node')} {'is' if len(missing) == 1 else 'are'}"
        sentences.append(f"{subject} absent: {listed(missing)}.")
    return " ".join(sentences) or None


def _mark_slowest(stages: list[dict[str, Any]]) -> None:
    """Every step passes through all of a pipeline's stages, so their totals compare as their means do."""
    for stage in stages:
        runner_up = max((other["busy_seconds"] for other in stages if other is not stage), default=None)
        is_slower = runner_up is not None and stage["busy_seconds"] > _SLOWER_BY * runner_up
        stage["is_slowest"] = is_slower and stage["steps"] >= _STEPS_TO_JUDGE


def _histogram(durations: Durations) -> dict[str, Any]:
    return {"bounds": list(BOUNDS_S), "counts": list(durations.counts), "seconds": durations.seconds}
