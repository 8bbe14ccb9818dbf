"""`GET /health` and `GET /cluster`."""

from typing import Any

from infercore.server.routes import Operation, Service


async def _health(service: Service, _: object) -> dict[str, Any]:
    service.check_ready()
    return {"status": "ok"}


async def _cluster(service: Service, _: object) -> dict[str, Any]:
    return service.pool.status()


_STAGE = {"node": str, "engine": str, "start_layer": int, "end_layer": int}
_MODEL = {"name": str, "state": ("loaded", "loading", "unloaded", "failed"), "memory_bytes": int}
_CLUSTER = {"models": [_MODEL], "stages": [_STAGE], "nodes": [dict], "running": int, "waiting": int, "recoveries": int}

OPERATIONS = [
    Operation("GET", "/health", "Whether requests can be served", _health, {"status": "ok"}),
    Operation("GET", "/cluster", "The models, the stages, the nodes, the queue and the KV cache", _cluster, _CLUSTER),
]
