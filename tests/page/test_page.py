"""The page in real Chromium, on the dummy."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import adjust, ask, chromium, finished_answer, last_answer, visiting
from tests.support.cluster import DUMMY, Cluster
from tests.support.processes import STATEFUL, serving, wait_until

pytestmark = pytest.mark.slow

HOSTILE = [
    "<script>window.ran = 1</script>",
    "<img src=x onerror='window.ran = 1'>",
    "[a](javascript:window.ran=1)",
    "[b](JaVaScRiPt:alert(1))",
    "[c](data:text/html,hello)",
    "&lt;b&gt;",
]
REPLY = "\n\n".join(
    [
        "# Title",
        "Some **bold *and* plain**, `a < b`, snake_case_name and [a link](https://example.com/a_(b)).",
        "1. One\n   - Inner\n2. Two",
        "```html\n<b>bold</b>\n\n# not a title\n```",
        "| A | B |\n|---|---|\n| 1 | 2 |",
        "![a picture](https://example.com/pixel.png)",
        *HOSTILE,
    ]
)
PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def scripted():
    with serving(*STATEFUL, "--engine-option", f"reply={REPLY}") as server:
        yield server


@pytest.fixture(scope="module")
def endless():
    with serving(*STATEFUL, "--engine-option", "delay=0.005", "--api-key", "sésame") as server:
        server.http.headers["authorization"] = "Bearer sésame"
        yield server


@pytest.fixture
def unlocked(browser, endless):
    with visiting(browser, endless) as page:
        page.get_by_label("API key", exact=True).fill("sésame")
        page.keyboard.press("Enter")
        expect(page.locator("#state")).to_have_text("serving")
        yield page


def test_markdown_is_drawn_and_markup_stays_text(browser, scripted):
    with visiting(browser, scripted) as page:
        ask(page, HOSTILE[1])
        expect(finished_answer(page).locator(".remark")).to_have_text(
            re.compile(rf"{len(REPLY)} tokens · [\d.]+ tokens/s")
        )
        answer = last_answer(page).locator(".answer")
        for selector, texts in {
            "h3": ["Title"],
            "strong em": ["and"],
            "em": ["and"],
            "code": ["a < b", "<b>bold</b>\n\n# not a title"],
            "ol > li > ul": ["Inner"],
            "td": ["1", "2"],
            "script, img, b": [],
        }.items():
            assert answer.locator(selector).all_text_contents() == texts
        assert answer.locator("> p").all_text_contents()[-len(HOSTILE) :] == HOSTILE
        links = [link.get_attribute("href") for link in answer.locator("a").all()]
        assert links == ["https://example.com/a_(b)", "https://example.com/pixel.png"]
        assert page.locator("article.user").text_content() == HOSTILE[1] == page.locator("#chats .title").text_content()
        assert page.evaluate("window.ran") is None


def test_no_text_makes_the_markdown_fail_or_hang(browser, scripted):
    texts = [REPLY[:end] for end in range(len(REPLY))]
    texts += [piece * 5000 for piece in ("> ", "- ", "*a ", "**a ", "[", "[a](", "`a``", "|-\n", " ", "_*", "1. a\n ")]
    with visiting(browser, scripted) as page:
        count = "async (texts) => { const m = await import('/page/markdown.js'); return texts.map(m.markdown).length }"
        assert page.evaluate(count, texts) == len(texts)


def test_the_key_is_asked_for_until_it_is_right_and_is_not_stored(browser, endless):
    with visiting(browser, endless) as page:
        for key, shown in (("wrong", "That key was refused"), ("sésame", "serving")):
            page.get_by_label("API key", exact=True).fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_text(shown).first).to_be_visible()
        assert "sésame" not in page.evaluate("JSON.stringify(localStorage)")


def test_settings_reach_the_server_and_an_answer_is_stopped_and_retried_from_the_keyboard(unlocked, endless):
    page = unlocked
    adjust(page, system="Be brief.", temperature=0.5, seed=7)
    with page.expect_request("**/chat/completions") as sent:
        page.get_by_role("textbox", name="Message").focus()
        for key in ("H", "Shift+Enter", "i", "Enter"):
            page.keyboard.press(key)
    body = sent.value.post_data_json
    assert (body["messages"][0], body["temperature"], body["seed"]) == (
        {"role": "system", "content": "Be brief."},
        0.5,
        7,
    )
    assert body["messages"][1] == {"role": "user", "content": "H\ni"}
    expect(last_answer(page).locator(".answer")).to_have_text(re.compile(r"\w"))
    page.keyboard.press("Escape")
    expect(finished_answer(page)).to_contain_text("Stopped")
    wait_until(lambda: endless.cluster()["running"] == 0)
    adjust(page, max_tokens=12)
    page.get_by_role("textbox", name="Message").focus()
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(finished_answer(page)).to_contain_text("Reached the limit · 12 tokens")
    whole = endless.http.post("/v1/chat/completions", json=body | {"stream": False, "max_tokens": 12}).json()
    assert page.locator(".answer").all_text_contents() == [whole["choices"][0]["message"]["content"]]


def test_a_refusal_is_shown_and_a_failed_retry_keeps_the_answer(unlocked):
    page = unlocked
    adjust(page, max_tokens=5)
    ask(page, "Hello")
    text = finished_answer(page).locator(".answer").text_content()
    adjust(page, repetition_penalty=0)
    page.get_by_role("button", name="Retry").click()
    expect(finished_answer(page).locator(".error")).to_contain_text("repetition_penalty")
    assert last_answer(page).locator(".answer").text_content() == text


def test_chats_outlast_the_page_and_version_1_still_opens(browser, scripted):
    messages = [{"role": "user", "content": "Old"}, {"role": "assistant", "content": "*Kept*", "remark": "2 tokens"}]
    stored = {
        "infercore.chat.a": json.dumps({"version": 1, "id": "a", "updated": 1, "messages": messages}),
        "infercore.chat.later": json.dumps({"version": 99, "id": "later", "updated": 2, "messages": messages}),
        "infercore.chat.damaged": '{"version": 1, "messages": [nu',
        "infercore.settings": json.dumps({"version": 1, "system": "", "sampling": {"max_tokens": 7}}),
    }
    with visiting(browser, scripted) as page:
        page.evaluate("(stored) => Object.assign(localStorage, stored)", stored)
        page.reload()
        ask(page, "New")
        finished_answer(page)
        page.reload()
        expect(page.locator(".answer")).to_have_text("Title")
        expect(page.locator("#chats .title")).to_have_text(["New", "Old"])
        page.on("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Delete: New").click()
        page.get_by_role("button", name="Old", exact=True).click()
        expect(page.locator(".answer em")).to_have_text("Kept")
        assert page.evaluate("({...localStorage})") == stored


def test_full_storage_is_reported_and_the_chat_goes_on(browser, scripted):
    fill = "for (let n = 2 ** 22, i = 0; n >= 1; i++) try { localStorage[i] = 'x'.repeat(n) } catch { n /= 2 }"
    with visiting(browser, scripted) as page:
        page.evaluate(f"() => {{ {fill} }}")
        ask(page, "Hello")
        expect(finished_answer(page)).to_contain_text("Title")
        expect(page.get_by_text("storage is full")).to_be_visible()
        page.get_by_role("button", name="New chat").click()
        page.get_by_role("button", name="Hello", exact=True).click()
        expect(finished_answer(page)).to_contain_text("Title")


def test_two_tabs_that_write_one_chat_keep_both_and_a_deletion_holds(browser):
    with serving(*STATEFUL, "--engine-option", "delay=0.01") as server, visiting(browser, server) as first:
        ask(first, "Hello")
        (second := first.context.new_page()).goto(server.url)
        second.get_by_role("button", name="Hello", exact=True).click()
        ask(second, "More")
        expect(first.locator("#chats .title")).to_have_text(["Hello", "Hello"])
        first.on("dialog", lambda dialog: dialog.accept())
        first.get_by_role("button", name="Delete: Hello").first.click()
        wait_until(lambda: server.cluster()["running"] == 1)
        expect(second.locator("#chats .title")).to_have_text(["Hello"])


def test_it_fits_a_phone_in_light_and_dark(browser, scripted):
    grounds = set()
    for scheme in ("light", "dark"):
        with visiting(browser, scripted, **PHONE, color_scheme=scheme) as page:
            ask(page, "x" * 200)
            finished_answer(page)
            for view, part in (("Chat", "#scroller"), ("Cluster", "#cluster-view")):
                page.get_by_role("link", name=view, exact=True).tap()
                expect(page.locator(part)).to_be_visible()
                assert max(page.locator(each).evaluate("(it) => it.scrollWidth") for each in ("html", part)) <= 360
            grounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(grounds) == 2


def test_the_cluster_view_shows_stages_spares_the_slowest_and_a_server_that_has_gone(browser):
    with Cluster() as cluster:
        nodes = [cluster.node("<b>slow</b>", *DUMMY, "--engine-option", "delay=0.02"), cluster.node("idle")]
        head = cluster.head(nodes, *STATEFUL, "--split", "5,3")
        with visiting(browser, head) as page:
            ask(page, "Hello")
            page.get_by_role("link", name="Cluster").click()
            expect(page.locator(".node.slowest")).to_have_text(
                re.compile(r"<b>slow</b>.*Enginedummy.*Layers5 to 7Memory.*iB of .*A step[\d.]+ msLink delay[\d.]+ ms")
            )
            expect(page.locator(".node.spare")).to_contain_text("idle")
            expect(page.locator("#plot svg")).to_have_attribute("aria-label", re.compile(r"peak was [1-9]"))
            head.process.kill()
            expect(page.locator("#state")).to_have_text("offline")
            page.get_by_role("link", name="Chat").click()
            expect(finished_answer(page)).to_contain_text("connection to the server was lost")
            assert last_answer(page).locator(".answer").text_content()
