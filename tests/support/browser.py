"""Real Chromium, which can resolve no name and so reaches only the test's own server."""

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
    page.get_by_role("textbox", name="Message").fill(text)
    page.get_by_role("button", name="Send").click()


def last_answer(page):
    return page.locator("article.assistant").last


def finished_answer(page):
    expect(last_answer(page).get_by_role("button", name="Retry")).to_be_visible()
    return last_answer(page)


def adjust(page, **fields):
    page.get_by_role("button", name="Settings").click()
    for name, value in fields.items():
        page.locator(f"#settings [name={name}]").fill(str(value))
    page.get_by_role("button", name="Save").click()
