"""Real Chromium, which can resolve no name and so reaches only the test's own server."""

import json
import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

_NAMES = (
    "chromium",
    "chromium-browser",
    "google-chrome",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
)
_PATIENCE_MS = 120_000
PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}

expect.set_options(timeout=_PATIENCE_MS)


@contextmanager
def chromium():
    program = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None)
    assert program, "These tests need Chromium. Install it, or set CHROMIUM to its program."
    with sync_playwright() as driver:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        yield driver.chromium.launch(executable_path=program, args=flags)


@contextmanager
def visiting(browser, server, **device):
    """Fails if a script does, or if the page breaks its security policy or asks anything of another server."""
    faults = []
    with browser.new_context(**device) as context:
        context.set_default_timeout(_PATIENCE_MS)
        context.on("weberror", lambda error: faults.append(str(error.error)))
        context.on("console", lambda message: "Policy" in message.text and faults.append(message.text))
        context.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        page = context.new_page()
        page.goto(server.url)
        yield page
    assert not faults


def ask(page, text):
    box(page).fill(text)
    page.get_by_role("button", name="Send").click()


def last_answer(page):
    return page.locator("article.assistant").last


def finished_answer(page):
    expect(last_answer(page).get_by_role("button", name="Retry")).to_be_visible()
    expect(page.locator("[aria-busy=true]")).to_have_count(0)
    return last_answer(page)


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def delete(button):
    button.click()
    press(button.page, "Yes, delete it")


def box(page):
    return page.get_by_role("textbox", name="Message")


def show(page, *contents):
    """Store a chat in which the user and the model take turns, and open it."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": each} for index, each in enumerate(contents)]
    chat = json.dumps({"version": 1, "id": "shown", "updated": 1, "messages": messages})
    page.evaluate(
        "(chat) => { localStorage['infercore.chat.shown'] = chat; sessionStorage['infercore.open'] = 'shown' }", chat
    )
    page.reload()
    return finished_answer(page).locator(".answer")


def texts(page):
    """Of every message, once all are drawn."""
    expect(page.locator("[aria-busy=true]")).to_have_count(0)
    return page.locator(".said, .answer").all_text_contents()


def adjust(page, **fields):
    press(page, "Settings")
    for name, value in fields.items():
        page.locator(f"#settings [name={name}]").fill(str(value))
    press(page, "Save")
