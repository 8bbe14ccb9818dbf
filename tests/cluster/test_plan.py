import re

import pytest

from infercore.cluster.net.trust import VARIABLE, new_token
from tests.support.cluster import DUMMY, layout, peers
from tests.support.processes import STATEFUL, error_of, infercore

pytestmark = pytest.mark.slow


def rows(done):
    assert done.returncode == 0, done.stderr
    table = [re.split(r"\s{2,}", line) for line in done.stdout.split("\n\n")[1].splitlines()]
    return {row[0]: dict(zip(table[0], row, strict=True)) for row in table[1:]}


def test_plan_shows_what_serve_then_does_and_takes_no_node(cluster):
    small = ["--memory", "5MiB", "--engine-option", "delay=0.01"]
    nodes = [
        cluster.node("fast", *DUMMY, "--memory", "6MiB"),
        cluster.node("slow", *DUMMY, "--engine-option", "delay=1"),
    ]
    done = infercore("plan", *STATEFUL, *small, *peers(nodes))
    shown = {name: (row["LAYERS"], row["NEEDS"]) for name, row in rows(done).items()}
    assert shown == {"local": ("0-1", "2.0 MiB"), "fast": ("2-7", "6.0 MiB"), "slow": ("spare", "-")}
    assert 0 < float(re.search(r"Predicted: (\S+) tokens/s", done.stdout)[1]) <= 50
    assert not any("Working for" in node.log.read_text() for node in nodes)
    head = cluster.head(nodes, *STATEFUL, *small)
    assert layout(head) == [("local", 0, 1), ("fast", 2, 7)]
    assert rows(infercore("plan", *STATEFUL, *small, *peers(nodes)))["fast"]["LAYERS"] == "2-7"
    assert head.cluster()["recoveries"] == 0


def test_plan_loads_and_fetches_nothing(cluster, tiny_llama, tmp_path):
    env = {"INFERCORE_CACHE_DIR": str(tmp_path)}
    node = cluster.node("a", "--engine", "onnx", env=env)
    planned = infercore("plan", "--engine", "onnx", "--model", tiny_llama, "--split", "1,3", *peers([node]), env=env)
    assert rows(planned)["a"]["LAYERS"] == "1-3"
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {"config.json", "config.json.v1"}


def test_a_peer_that_is_not_what_it_seems_is_explained(cluster):
    def fault(*addresses):
        named = [word for address in addresses for word in ("--peer", address)]
        return error_of(infercore("plan", *STATEFUL, *named, "--split", "0,4,4" if addresses[1:] else "4,4"))

    node, guarded = cluster.node("a"), cluster.node("b", env={VARIABLE: new_token()})
    assert "are the same node" in fault(node.address, node.address.replace("127.0.0.1", "localhost"))
    assert f"set {VARIABLE} here too" in fault(guarded.address)
    assert "not an infercore node" in fault(cluster.head([], *STATEFUL).url.removeprefix("http://"))


def test_plan_says_by_how_much_a_model_does_not_fit(cluster):
    node = cluster.node("a", *DUMMY, "--memory", "2MiB")
    options = [*STATEFUL, "--memory", "3MiB", *peers([node])]
    assert "does not fit, by 3.0 MiB" in error_of(infercore("plan", *options))
    assert "on a, which lends 2.0 MiB. That is 3.0 MiB too little" in error_of(
        infercore("plan", *options, "--split", "3,5")
    )
    node.kill()
    assert f"Missing: {node.address}. Nothing is listening" in error_of(infercore("plan", *options))
