"""What a person does with a chat, in real Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from infercore.contract.params import RANGES
from tests.support.browser import adjust, ask, box, delete, finished_answer, last_answer, press, show, texts, visiting
from tests.support.processes import STATEFUL, serving, wait_until

pytestmark = pytest.mark.slow


def begun(page):
    expect(page.locator("article[aria-busy=true] .answer")).to_have_text(re.compile(r"\w"))


def sent_by(page, act):
    with page.expect_request("**/chat/completions") as sent:
        act()
    return [message["content"] for message in sent.value.post_data_json["messages"]]


@pytest.fixture(scope="module")
def small():
    with serving(*STATEFUL, "--max-context", 512, "--engine-option", f"reply={'a' * 60}") as server:
        yield server


def test_settings_reach_the_server_and_an_answer_is_stopped_and_retried_from_the_keyboard(page, endless):
    adjust(page, system="Be brief.", temperature=0.5, seed=7)
    with page.expect_request("**/chat/completions") as sent:
        box(page).focus()
        for key in ("H", "Shift+Enter", "i", "Enter"):
            page.keyboard.press(key)
    body = sent.value.post_data_json
    assert body["messages"] == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "H\ni"}]
    assert (body["temperature"], body["seed"]) == (0.5, 7)
    begun(page)
    page.keyboard.press("Escape")
    expect(finished_answer(page)).to_contain_text("Stopped")
    wait_until(lambda: endless.cluster()["running"] == 0)
    adjust(page, max_tokens=12)
    box(page).focus()
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(last_answer(page)).to_contain_text("Reached the limit · 12 tokens")
    whole = endless.http.post("/v1/chat/completions", json=body | {"stream": False, "max_tokens": 12}).json()
    assert texts(page)[1] == whole["choices"][0]["message"]["content"].strip()


def test_a_retry_that_is_stopped_keeps_the_earlier_version(page):
    show(page, "Hello", "First", "More", "Last")
    press(page.locator("article").nth(1), "Retry")
    begun(page)
    press(page, "Stop")
    expect(finished_answer(page).locator(".versions")).to_contain_text("2 of 2")
    second = texts(page)
    page.reload()
    press(page, "Earlier version")
    assert texts(page) == ["Hello", "First", "More", "Last"]
    press(page, "Later version")
    assert texts(page) == second


def test_a_retry_that_brings_nothing_changes_nothing(page):
    show(page, "Hello", "First")
    page.route("**/chat/completions", lambda _: None)  # as in a queue
    press(page, "Retry")
    expect(page.locator("article[aria-busy=true]")).to_be_visible()
    press(page, "Stop")
    assert texts(page) == ["Hello", "First"]
    page.context.set_offline(True)
    page.unroute("**/chat/completions")
    press(page, "Retry")
    expect(page.locator("#refusal")).to_have_text("The server does not answer.")
    assert page.locator(".answer").all_text_contents() == ["First"]
    expect(page.locator(".versions")).to_have_count(0)


def test_an_edit_outlasts_a_reload_and_keeps_what_it_replaces(page):
    adjust(page, max_tokens=5)
    show(page, "One", "Two", "Three", "Four")
    articles, editor = page.locator("article"), page.get_by_label("Edited text")
    press(articles.nth(1), "Edit")
    editor.fill("Deux")
    press(page, "Save")
    assert texts(page) == ["One", "Deux", "Three", "Four"]
    press(articles.nth(2), "Edit")
    editor.fill("Trois")
    page.reload()
    expect(editor).to_have_value("Trois")
    assert sent_by(page, lambda: press(page, "Save and answer")) == ["One", "Deux", "Trois"]
    finished_answer(page)
    press(articles.nth(2), "Earlier version")
    assert texts(page) == ["One", "Deux", "Three", "Four"]
    press(articles.nth(1), "Earlier version")
    assert texts(page) == ["One", "Two"]


def test_deleting_a_message_takes_only_that_one(page):
    show(page, "One", "Two", "Three", "Four")
    articles = page.locator("article")
    press(articles.nth(3), "Edit")
    page.get_by_label("Edited text").fill("Quatre")
    press(page, "Save")
    delete(articles.nth(1).get_by_role("button", name="Delete"))
    expect(page.locator(".said, .answer")).to_have_text(["One", "Three", "Quatre"])
    delete(articles.nth(2).get_by_role("button", name="Delete"))
    expect(articles.last).to_contain_text("Four")
    page.reload()
    assert texts(page) == ["One", "Three", "Four"]
    box(page).fill("Draft")
    for left in (2, 1, 0):
        delete(articles.first.get_by_role("button", name="Delete"))
        expect(articles).to_have_count(left)
    expect(page.locator("#chats li")).to_have_count(0)
    expect(box(page)).to_have_value("Draft")


def test_a_double_click_on_send_does_not_stop_the_answer(page):
    adjust(page, max_tokens=30)
    box(page).fill("Hello")
    page.locator("#send").dblclick()
    expect(finished_answer(page)).to_contain_text("Reached the limit · 30 tokens")


def test_a_draft_stays_with_its_chat(page):
    show(page, "Hello", "First")
    box(page).fill("For the old chat")
    press(page, "New chat")
    expect(box(page)).to_have_value("")
    box(page).fill("For a new chat")
    page.reload()
    expect(box(page)).to_have_value("For a new chat")
    press(page, "Hello")
    expect(box(page)).to_have_value("For the old chat")
    press(page, "New chat")
    expect(box(page)).to_have_value("For a new chat")


def test_a_reload_keeps_all_that_had_come(page):
    ask(page, "Hello")
    begun(page)
    seen = last_answer(page).locator(".answer").text_content()
    page.reload()
    expect(finished_answer(page)).to_contain_text("Interrupted")
    assert texts(page)[1].startswith(seen.strip())


def test_a_second_tab_follows_an_answer_and_can_stop_it(page, endless):
    ask(page, "Hello")
    (second := page.context.new_page()).goto(endless.url)
    press(second, "Hello")
    begun(second)
    growing = second.locator("article[aria-busy=true] .answer")
    expect(growing).to_have_text(re.compile(f".{{{len(growing.text_content()) + 5}}}"))
    box(second).fill("Typed here")
    expect(box(page)).to_have_value("Typed here")
    assert "Interrupted" not in second.locator("#messages").text_content()
    press(second, "Stop")
    for tab in (page, second):
        expect(finished_answer(tab)).to_contain_text("Stopped")
    assert texts(page) == texts(second)
    wait_until(lambda: endless.cluster()["running"] == 0)


def test_two_tabs_that_write_one_chat_keep_both_and_a_deletion_holds(page, endless):
    ask(page, "Hello")
    begun(page)
    (second := page.context.new_page()).goto(endless.url)
    second.evaluate("""() => {
        const key = Object.keys(localStorage).find((each) => each.includes(".chat."));
        const messages = [{role: "user", content: "Hi"}];
        localStorage[key] = JSON.stringify({...JSON.parse(localStorage[key]), messages});
    }""")
    expect(page.locator("#chats li")).to_have_count(2)
    second.reload()
    for title in ("Hi", "Hello"):
        delete(second.get_by_role("button", name=f"Delete: {title}"))
    wait_until(lambda: endless.cluster()["running"] == 0)
    expect(page.locator("article")).to_have_count(0)


def test_a_deletion_keeps_what_another_tab_added_while_it_was_being_confirmed(page, endless):
    adjust(page, max_tokens=5)
    show(page, "One", "Two")
    press(page.locator("article").first, "Delete")
    (second := page.context.new_page()).goto(endless.url)
    press(second, "One")
    ask(second, "Three")
    expect(page.locator(".remark")).to_contain_text("5 tokens")
    press(page, "Yes, delete it")
    expect(second.locator("article")).to_have_count(3)
    assert texts(second)[:2] == ["Two", "Three"]


def test_a_full_chat_says_so_and_goes_on_without_its_oldest_messages(browser, small):
    with visiting(browser, small) as page:
        old = [f"{index} {'x' * 50}" for index in range(6)]
        show(page, *old)
        count = small.http.post(
            "/tokenize",
            json={"messages": [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(old)]},
        ).json()["count"]
        expect(page.locator("#context")).to_have_text(f"{count} of 512 tokens")
        ask(page, question := "y" * (520 - count))
        expect(page.locator("#refusal")).to_contain_text("This chat is full")
        expect(box(page)).to_have_value(question)
        assert texts(page) == old
        sent = sent_by(page, lambda: press(page, "Leave out the oldest messages"))
        assert sent in ([question], [*old[4:], question])
        expect(last_answer(page).locator(".remark")).to_contain_text("60 tokens")
        assert texts(page) == [*old, question, "a" * 60]
        expect(page.locator("article.left-out")).to_have_count(7 - len(sent))
        expect(page.locator("#refusal")).to_be_hidden()
        assert sent_by(page, lambda: press(page.locator("article").nth(1), "Retry")) == old[:1]
        finished_answer(page)
        press(page, "Earlier version")
        press(page, "Undo")
        expect(page.locator("#context")).to_have_text("512 of 512 tokens")
        ask(page, "More")
        press(page, "Start a new chat")
        assert sent_by(page, lambda: press(page, "Send")) == ["More"]


def test_too_long_a_paste_returns_to_the_box_and_the_chat_goes_on(browser, small):
    with visiting(browser, small) as page:
        for paste in ("x" * 600, "x " * 400_000):
            ask(page, paste)
            expect(page.locator("#refusal")).to_contain_text("This message is too long")
            assert box(page).input_value() == paste
            expect(page.locator("article, #chats li")).to_have_count(0)
        ask(page, "x" * 470)
        expect(finished_answer(page)).to_contain_text("Cut short, since this chat is full")


def test_a_setting_out_of_range_is_refused_in_place(page):
    adjust(page, repetition_penalty=0, top_k=1.5)
    expect(page.locator("#settings .error:visible")).to_have_text(
        ["Give a whole number of 0 or more.", "Give a number from 0.01 to 100."]
    )
    assert page.evaluate("localStorage.length") == 0
    for field in page.locator("#settings input").all():
        kind, least, most = RANGES[field.get_attribute("name")]
        assert least <= float(field.get_attribute("min")) <= float(field.get_attribute("max") or "inf") <= most
        assert (field.get_attribute("step") == "any") == (kind is float)


def test_a_bad_setting_that_was_stored_is_pointed_out_and_the_text_returns(page):
    settings = json.dumps({"version": 1, "system": "", "sampling": {"repetition_penalty": 0}})
    page.evaluate("(settings) => localStorage['infercore.settings'] = settings", settings)
    ask(page, "Hello")
    press(page, "Open the settings")
    expect(page.locator("#settings .error:visible")).to_have_text("Give a number from 0.01 to 100.")
    assert page.locator("#prompt").input_value() == "Hello"


def test_a_wrong_key_is_refused_in_place_and_the_right_one_is_not_stored(browser):
    with serving(*STATEFUL, "--api-key", "sésame") as server, visiting(browser, server) as page:
        page.evaluate("unlock.onclose = () => window.wasClosed = true; 0")
        page.get_by_label("API key", exact=True).fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("That key was refused")).to_be_visible()
        assert page.evaluate("window.wasClosed") is None
        page.get_by_label("API key", exact=True).fill("sésame")
        page.keyboard.press("Enter")
        expect(page.locator("#state")).to_have_text("serving")
        assert show(page, "Hello", "*Kept*").locator("em").text_content() == "Kept"
        assert "sésame" not in page.evaluate("JSON.stringify(localStorage)")


def test_each_chat_keeps_its_model(browser):
    with serving(*STATEFUL, "--add-model", "dummy-deep") as server, visiting(browser, server) as page:
        adjust(page, max_tokens=5)
        picker = page.get_by_label("Model", exact=True)
        expect(picker.locator("option")).to_have_text(["dummy-stateful", "dummy-deep (unloaded)"])
        for model in ("dummy-deep", "dummy-stateful"):
            press(page, "New chat")
            picker.select_option(model)
            ask(page, f"To {model}")
            expect(finished_answer(page).locator(".remark")).to_contain_text(model)
        page.reload()
        press(page, "To dummy-deep")
        expect(picker).to_have_value("dummy-deep")
        page.get_by_role("link", name="Cluster").click()
        expect(page.locator("#models li")).to_have_text(
            [re.compile("statefulloaded"), re.compile("deeploaded.*leaves in")]
        )


def test_a_chat_is_exported(page):
    adjust(page, system="Be brief.")
    show(page, "Why/not?", "$x$ é")
    files = {}
    for kind in ("Markdown", "JSON"):
        with page.expect_download() as download:
            press(page, kind)
        files[download.value.suggested_filename] = download.value.path().read_text("utf-8")
    assert files["Why-not.md"] == "## System prompt\n\nBe brief.\n\n## You\n\nWhy/not?\n\n## The model\n\n$x$ é\n"
    assert json.loads(files["Why-not.json"])["messages"][1] == {"role": "assistant", "content": "$x$ é"}


def test_chats_outlast_the_page_and_version_1_opens_whole(page):
    answer = {"role": "assistant", "content": "*Kept*", "reasoning": "So", "remark": "2 tokens", "error": "Lost"}
    messages = [{"role": "user", "content": "Old"}, answer]
    stored = {
        "infercore.chat.a": json.dumps({"version": 1, "id": "a", "updated": 1, "messages": messages}),
        "infercore.chat.later": json.dumps({"version": 99, "id": "later", "updated": 2, "messages": messages}),
        "infercore.chat.damaged": '{"version": 1, "messages": [nu',
        "infercore.settings": json.dumps({"version": 1, "system": "", "sampling": {"max_tokens": 7}}),
    }
    page.evaluate("(stored) => Object.assign(localStorage, stored)", stored)
    page.reload()
    ask(page, "New")
    finished_answer(page)
    page.reload()
    expect(page.locator(".remark")).to_contain_text("7 tokens")
    expect(page.locator("#chats .title")).to_have_text(["New", "Old"])
    delete(page.get_by_role("button", name="Delete: New"))
    press(page, "Old")
    expect(page.locator(".reasoning, .answer em, article .error, .remark")).to_have_text(
        ["So", "Kept", "Lost", "2 tokens"]
    )
    assert page.evaluate("({...localStorage})") == stored


def test_full_storage_is_reported_and_the_chat_goes_on(browser, small):
    fill = "for (let n = 2 ** 22, i = 0; n >= 1; i++) try { localStorage[i] = 'x'.repeat(n) } catch { n /= 2 }"
    with visiting(browser, small) as page:
        page.evaluate(f"() => {{ {fill} }}")
        ask(page, "Hello")
        finished_answer(page)
        expect(page.get_by_text("storage is full")).to_be_visible()
        press(page, "New chat")
        press(page, "Hello")
        assert texts(page) == ["Hello", "a" * 60]
