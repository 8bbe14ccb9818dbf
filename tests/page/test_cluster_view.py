"""What the page, `GET /cluster` and `infercore status` say of real nodes, in real Chromium."""

import json
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE, ask, finished_answer, last_answer, visiting
from tests.support.cluster import DUMMY, WIDE, Cluster, Stream, complete, groups, layout, requests
from tests.support.processes import STATEFUL, infercore, serving, wait_until

pytestmark = pytest.mark.slow

SLOW = ["--engine-option", "delay=0.002"]
ENDLESS = requests(1, 30_000)[0]
CROWD = """
import asyncio, contextlib, json, sys
from infercore.llm import lend

async def main():
    async with contextlib.AsyncExitStack() as stack:
        nodes = (lend(listen="127.0.0.1:0", engine="dummy", name=f"worker-{index}.lab.example") for index in range(24))
        print(json.dumps([await stack.enter_async_context(node) for node in nodes]), flush=True)
        await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""
HESITATION = """
import os, time
from infercore_dummy import StatefulEngine

def costs(self, usual=StatefulEngine.costs):
    while os.path.exists({gate!r}):
        time.sleep(0.05)
    return usual(self)

StatefulEngine.costs = costs
"""


@pytest.fixture
def cluster():
    with Cluster() as made:
        yield made


@contextmanager
def watching(browser, head, **device):
    with visiting(browser, head, **device) as page:
        page.get_by_role("link", name="Cluster").click()
        yield page


def figure(page, name):
    return page.locator("#figures .card").filter(has_text=name).locator("dd")


def events(page, kind):
    return page.locator("#events li").filter(has=page.locator(f".badge.{kind}"))


def status_of(head):
    return infercore("status", "--url", head.url).stdout


@contextmanager
def closed_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in held:
            each.bind(("127.0.0.1", 0))
        yield [f"127.0.0.1:{each.getsockname()[1]}" for each in held]


def test_it_shows_stages_the_slowest_and_a_spare_that_dies(browser, cluster):
    slow, idle = cluster.node("<b>slow</b>", *DUMMY, "--engine-option", "delay=0.005"), cluster.node("idle")
    head = cluster.head([slow, idle], *STATEFUL, "--split", "5,3")
    with watching(browser, head) as page:
        complete(head, ENDLESS | {"max_tokens": 40})
        expect(page.locator(".node.slowest")).to_have_text(
            re.compile(
                rf"<b>slow</b>5.*{slow.address}Enginedummy.*Layers5 to 7Memory.*iB of .*"
                r"A step[\d.]+ msLink delay[\d.]+ ms"
            )
        )
        assert re.search(rf"<b>slow</b> .* {slow.address} +slowest", status_of(head))
        expect(page.locator(".node.spare")).to_contain_text("idle")
        idle.kill()
        expect(events(page, "loss")).to_contain_text(f"idle at {idle.address} is out of the cluster")
        expect(page.locator("#state")).to_have_text("degraded")
        idle.start()
        expect(events(page, "join").first).to_contain_text(f"idle at {idle.address} has joined")
        expect(page.locator("#state")).to_have_text("serving")
        assert head.cluster()["recoveries"] == 0


def test_neither_of_two_equal_nodes_is_the_slowest(browser, cluster):
    head, _ = cluster.dummies("0,4,4", delay=0.01)
    with watching(browser, head) as page:
        Stream(head, ENDLESS)
        wait_until(lambda: head.cluster()["stages"][0]["steps"] > 40)
        for _ in range(3):
            with page.expect_response("**/cluster"):
                expect(page.locator(".pipeline .badge")).to_have_text(["active", "active"], timeout=5000)
        assert [stage["is_slowest"] for stage in head.cluster()["stages"]] == [False, False]


def test_a_server_that_stops_looks_stale_and_leaves_a_gap(browser):
    with serving(*STATEFUL, *SLOW) as head, visiting(browser, head) as page:
        ask(page, "Hello")
        page.get_by_role("link", name="Cluster").click()
        expect(page.locator("#plot svg")).to_have_attribute("aria-label", re.compile(r"peak was [1-9]"))
        head.process.kill()
        expect(page.locator("#stale")).to_have_text(re.compile(r"stale. The server last answered ([3-9]|\d\d) s ago"))
        expect(page.locator("#state")).to_have_text("offline")
        expect(page.locator("#replicas .badge, #models .badge")).to_have_text(["unknown"] * 3)
        expect(figure(page, "Tokens/s")).not_to_have_text(re.compile(r"\d"))
        with serving(*STATEFUL, "--port", head.url.rpartition(":")[2]):
            expect(page.locator("#stale")).to_be_hidden()
            expect(figure(page, "Tokens/s")).to_have_text("0")
            *before, after = page.locator("#plot .curve").evaluate_all(
                "(all) => all.map((it) => [...it.points].map(({x, y}) => [x, y]))"
            )
        assert after[0][0] - before[-1][-1][0] > 3
        assert {y for _, y in after} == {100}
        page.get_by_role("link", name="Chat").click()
        expect(last_answer(page)).to_contain_text("connection to the server was lost")
        assert last_answer(page).locator(".answer").text_content()


@pytest.mark.parametrize("shape", [["--split", "0,4,4"], ["--split", "0,8", "--tensor-parallel", 2]], ids=str)
def test_the_failure_names_the_node_that_was_killed(browser, cluster, shape):
    _, last = nodes = [cluster.node(name, *DUMMY, *SLOW) for name in ("healthy", "killed")]
    head = cluster.head(nodes, *WIDE, "--memory", 0, *shape)
    with watching(browser, head) as page:
        for count in range(1, 5):
            wait_until(lambda: sum(map(len, groups(head))) == 2)
            stream = Stream(head, ENDLESS | {"max_tokens": 40})
            wait_until(lambda stream=stream: stream.pieces)
            last.kill()
            expect(events(page, "failure")).to_have_count(count)
            stream.result()
            last.start()
        expect(events(page, "failure")).to_contain_text([f"killed at {last.address}: "] * 4)
    blamed = [each for each in head.cluster()["events"] if each["kind"] in ("failure", "loss")]
    assert [(each["nodes"], "healthy" in each["text"]) for each in blamed] == [(["killed"], False)] * 4


def test_an_answer_that_fails_during_a_recovery_is_shown_and_counted(browser, cluster):
    node = cluster.node("a", *DUMMY, *SLOW, "--memory", "5MiB")
    head = cluster.head([node], *STATEFUL, *SLOW, "--memory", "5MiB", "--recovery-timeout", 1)
    with visiting(browser, head) as page:
        ask(page, "Hello")
        expect(last_answer(page).locator(".answer")).to_have_text(re.compile(r"\w"))
        node.kill()
        expect(finished_answer(page).locator(".error")).to_contain_text("has not recovered within the limit of 1 s")
        expect(page.locator("#trouble")).to_contain_text(f"Not serving. 1 node is absent: a at {node.address}.")
        node.start()
        page.get_by_role("link", name="Cluster").click()
        expect(events(page, "recovery")).to_contain_text("too late for 1 answer.")
        expect(events(page, "error")).to_contain_text("1 answer failed. The cluster has not recovered")
        expect(figure(page, "Failed answers")).to_have_text("1")
    assert "0 waiting, 1 failed, 0 moved" in status_of(head)


def test_a_dead_replica_shows_in_the_header_and_its_answers_are_counted_as_moved(browser, cluster):
    _, lost = nodes = [cluster.node(name, *DUMMY, *SLOW) for name in "ab"]
    head = cluster.head(nodes, *STATEFUL, "--replicas", 2, "--split", "0,8")
    with watching(browser, head) as page:
        wait_until(lambda: len(layout(head)) == 2)
        streams = [Stream(head, body) for body in requests(2, 30_000)]
        wait_until(lambda: all(stream.pieces for stream in streams))
        lost.kill()
        trouble = f"1 of 2 replicas is not serving. 1 node is absent: b at {lost.address}."
        expect(page.locator("#trouble span")).to_have_text(trouble)
        expect(page.locator("#state")).to_have_text("degraded")
        expect(events(page, "move")).to_contain_text("Replica 1: 1 answer moved to another replica.")
        expect(figure(page, "Moved answers")).to_have_text("1")
    assert f"is serving. {trouble}" in status_of(head)


def test_a_node_that_has_answered_is_joining(browser, cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HESITATION.format(gate=str(gate := tmp_path / "gate")))
    node = cluster.node("late", env={"PYTHONPATH": str(tmp_path)})
    address = node.address
    node.kill()
    head = cluster.head([node], *STATEFUL, "--split", "4,4", ready=False)
    with watching(browser, head) as page:
        expect(page.locator(".node.absent")).to_contain_text("Nothing is listening there.")
        gate.touch()
        node.start()
        expect(page.locator(".node.joining")).to_contain_text(address)
        expect(page.locator("#trouble span")).to_have_text(f"Waiting for late at {address}. It is joining.")
        assert "listening" not in page.locator("#replicas").text_content()
        gate.unlink()
        expect(page.locator("#state")).to_have_text("serving")


def test_a_group_is_one_stage_with_a_card_for_each_member(browser, cluster):
    head = cluster.head([cluster.node("a")], *WIDE, "--tensor-parallel", 2, "--tensor-split", "1,3")
    with watching(browser, head) as page:
        expect(page.locator(".pipeline > li")).to_have_text([re.compile("Tensor-parallel group of 2")])
        expect(page.locator(".node")).to_have_text(
            [re.compile("local.*25% of each"), re.compile("^a.*Layers0 to 7Share75% of")]
        )


def test_eight_absent_nodes_take_one_line_on_a_phone(browser):
    with closed_ports(8) as addresses:
        peers = [word for address in addresses for word in ("--peer", address)]
        with (
            serving(*STATEFUL, *peers, "--split", f"0{',1' * 8}", ready=False) as head,
            watching(browser, head, **PHONE) as page,
        ):
            expect(page.locator(".replica > .hint")).to_have_text(
                f"Waiting for {', '.join(addresses[:3])} and 5 more. Nothing is listening there."
            )
            expect(page.locator("#trouble")).to_contain_text("8 nodes are absent")
            assert page.locator("#trouble").bounding_box()["height"] < 45
            expect(page.locator(".node.absent .name")).to_have_text(addresses)
            page.locator(".node.absent").last.tap()
            expect(page.locator(".node.absent .hint").last).to_be_visible()


def test_24_nodes_are_a_line_each_on_a_phone(browser):
    with subprocess.Popen([sys.executable, "-c", CROWD], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as crowd:
        peers = [word for address in json.loads(crowd.stdout.readline()) for word in ("--peer", address)]
        model = [*DUMMY, "--model", "dummy-deep", "--split", f"8{',1' * 24}"]
        with serving(*model, *peers) as head, watching(browser, head, **PHONE) as page:
            expect(page.locator(".pipeline .node")).to_have_count(25)
            assert page.locator(".pipeline").bounding_box()["height"] < 25 * 45
            assert page.locator("#cluster-view").evaluate("(it) => it.scrollWidth") <= 360
            (card := page.locator(".node").last).tap()
            complete(head, ENDLESS | {"max_tokens": 3})
            expect(card).to_contain_text(re.compile(r"A step[\d.]+ ms"))
            expect(card.get_by_text(peers[-1])).to_be_visible()  # it stays open as it is drawn again
