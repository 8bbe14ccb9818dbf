"""SmolLM2-135M on two nodes, from Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import adjust, ask, chromium, finished_answer, last_answer, visiting
from tests.support.cluster import Cluster

pytestmark = pytest.mark.slow

ENGINE = ["--engine", "native", "--threads", 1]
MODEL = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--dtype", "float32"]
QUESTION = "Write a long story about a lighthouse keeper."


def test_an_answer_outlives_a_node_and_the_cluster_view_shows_how():
    with Cluster() as cluster, chromium() as browser:
        nodes = [cluster.node(name, *ENGINE) for name in ("first", "second")]
        head = cluster.head(nodes, *MODEL, *ENGINE, "--memory", 0, "--split", "0,15,15")
        with visiting(browser, head) as page:
            adjust(page, temperature=0, max_tokens=150)
            ask(page, QUESTION)
            expect(last_answer(page).locator(".answer")).to_have_text(re.compile(r"\w \w"))
            nodes[1].freeze()  # so that the answer cannot end before the picture has been checked
            page.get_by_role("link", name="Cluster").click()
            expect(page.locator(".pipeline .name")).to_have_text(["first", "second"])
            assert head.cluster()["running"] == 1
            nodes[1].kill()
            expect(page.locator("#events .badge")).to_have_text(["recovery", "layout", "failure", "layout"])
            expect(page.locator(".pipeline .node")).to_have_text([re.compile("first.*0 to 29")])
            expect(page.locator(".node.absent")).to_contain_text("second")
            page.get_by_role("link", name="Chat").click()
            expect(finished_answer(page).locator(".remark")).to_contain_text("150 tokens")
            recovered = last_answer(page).locator(".answer").inner_text()
            page.get_by_role("button", name="Retry").click()
            assert finished_answer(page).locator(".answer").inner_text() == recovered
