"""`infercore status`."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import infercore
from infercore.cli.options import option
from infercore.cli.terminal import printable, table

_PATIENCE_S = 10
_LARGEST_REPLY = 2**26
_EVENTS_SHOWN = 5
_NODE_COLUMNS = ("NODE", "STATE", "ENGINE", "DEVICE", "LAYERS", "MEMORY", "A STEP", "LINK", "ADDRESS", "")


def status(
    url: Annotated[str, option("url", "Where 'infercore serve' listens.", "URL")] = "http://127.0.0.1:8000",
    api_key: Annotated[str | None, option("api-key", "The server's key, if it has one.", "KEY")] = None,
    as_json: Annotated[bool, option("json", "Print the server's own JSON.")] = False,
) -> None:
    """Show a running server's models, stages, nodes and queue. The exit status is 1 unless it takes requests."""
    cluster = _fetch(url, api_key)
    print(json.dumps(cluster, indent=2) if as_json else printable("\n".join(_lines(cluster))))
    if cluster["waiting_for"]:
        raise typer.Exit(1)


def _fetch(url: str, api_key: str | None) -> dict[str, Any]:
    """It follows no redirect and uses no proxy, so the key goes only to that server."""
    from contextlib import closing
    from http.client import HTTPConnection, HTTPException, HTTPSConnection
    from urllib.parse import urlsplit

    if api_key is not None and not api_key.isprintable():
        raise infercore.ConfigError("The API key has a line end or another control character in it.")
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("write it like http://127.0.0.1:8000")
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        with closing(kind(parts.hostname, parts.port, timeout=_PATIENCE_S)) as connection:
            headers = {"Authorization": f"Bearer {api_key}".encode()} if api_key else {}
            connection.request("GET", f"{parts.path.rstrip('/').removesuffix('/v1')}/cluster", headers=headers)
            with connection.getresponse() as reply:
                code, body = reply.status, reply.read(_LARGEST_REPLY)
    except (OSError, HTTPException, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise infercore.ConfigError(f"No server answers at {url} ({reason}). Start one, or set --url.") from None
    if code == 401:
        raise infercore.ConfigError(f"The server at {url} needs its API key. Set INFERCORE_API_KEY or --api-key.")
    try:
        cluster: dict[str, Any] = json.loads(body)
        list(_lines(cluster))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise infercore.ConfigError(f"What answers at {url}, with {code}, is not 'infercore serve'.") from None
    return cluster


def _lines(cluster: dict[str, Any]) -> Iterator[str]:
    from time import localtime, strftime

    cache, replicas = cluster["cache"], cluster["replicas"]
    subject = "The server" if "pool" in cluster else cluster["model"] or "The model"
    yield f"{subject} is {cluster['state']}. {cluster['waiting_for'] or cluster.get('trouble') or ''}".strip()
    yield (
        f"Answers: {cluster['running']} running, {cluster['waiting']} waiting, {cluster['answers']['error']} failed, "
        f"{cluster['moves']} moved. Tokens: {cluster['generated_tokens']}. "
        f"Cache: {cache['running_tokens'] + cache['idle_tokens']} of {cache['capacity_tokens']}. "
        f"Recoveries: {cluster['recoveries']}."
    )
    if pool := cluster.get("pool"):
        yield ""
        yield from _models(cluster["models"], pool)
    for index, replica in enumerate(replicas):
        yield ""
        if len(replicas) > 1:
            yield f"Replica {index} is {replica['state']}. {replica['waiting_for'] or ''}".strip()
        stages, nodes = ([each for each in cluster[kind] if each["replica"] == index] for kind in ("stages", "nodes"))
        named = {node["name"]: node for node in nodes}
        stages = [stage | member for stage in stages for member in stage.get("group", [{}])]
        rows = [_row(named.get(stage["node"], {}), stage) for stage in stages]
        rows += [_row(node, {}) for node in nodes if all(stage["node"] != node["name"] for stage in stages)]
        yield from table([_NODE_COLUMNS, *rows])
    if events := cluster["events"][-_EVENTS_SHOWN:]:
        yield ""
    for event in events:
        label = f"Replica {event['replica']}: " * (len(replicas) > 1)
        yield f"{strftime('%H:%M:%S', localtime(event['time']))}  {label}{event['text']}"


def _models(models: list[dict[str, Any]], pool: dict[str, Any]) -> Iterator[str]:
    from infercore.engine.sizes import format_size

    rows = [("MODEL", "TASK", "STATE", "MEMORY", "ACTIVE", "REQUESTS", "")]
    for each in models:
        memory = format_size(each["memory_bytes"]) if each["memory_bytes"] else "-"
        note = each["error"] or ("" if each["expires_in"] is None else f"leaves in {each['expires_in']:.0f} s")
        counts = str(each["active_requests"]), str(each["requests"])
        rows.append((each["name"], each["task"] or "-", each["state"], memory, *counts, note))
    yield from table(rows)
    if pool["budget_bytes"] is not None:
        yield f"They have {format_size(pool['used_bytes'])} of {format_size(pool['budget_bytes'])}."


def _row(node: dict[str, Any], stage: dict[str, Any]) -> tuple[str, ...]:
    from infercore.engine.sizes import format_size

    sizes = (format_size(each["memory_bytes"]) for each in (stage, node) if "memory_bytes" in each)
    cells = (
        stage.get("node") or node["name"],
        node.get("state"),
        (stage or node).get("engine"),
        (stage or node).get("device"),
        stage
        and f"{stage['start_layer']}-{stage['end_layer']}" + (f" ({stage['share']:.0%})" if "share" in stage else ""),
        " of ".join(sizes),
        stage.get("steps") and f"{1000 * stage['busy_seconds'] / stage['steps']:.1f} ms",
        node.get("link_seconds") and f"{1000 * node['link_seconds']:.2f} ms",
        node.get("address"),
    )
    note = node.get("reason") or node.get("activity") or ("slowest" if stage.get("is_slowest") else "")
    return *(cell or "-" for cell in cells), note
