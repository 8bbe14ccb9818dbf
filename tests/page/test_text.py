"""How a model's text is shown, in real Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import PHONE, ask, finished_answer, last_answer, press, show, visiting
from tests.support.processes import STATEFUL, serving

pytestmark = pytest.mark.slow

HOSTILE = [
    "<script>window.ran = 1</script>",
    "<img src=x onerror='window.ran = 1'>",
    "[a](javascript:window.ran=1)",
    "[b](JaVaScRiPt:alert(1))",
    "[c](data:text/html,hello)",
    "&lt;b&gt;",
]
PROSE = """# Title

Some **bold *and* plain**, `a < b`, $x^2$ 😀 and [a link](https://example.com/a_(b)).

1. One
   - Inner

2. Two

```html
<b>bold</b>

# not a title
```

| A | B |
|---|---|
| 1 | 2 |

![a picture](https://example.com/pixel.png)

"""


def saying(reply, delay=0):
    pace = ["--no-speculate"] if delay else []
    return serving(*STATEFUL, "--engine-option", f"reply={reply}", "--engine-option", f"delay={delay}", *pace)


def test_markdown_is_drawn_and_markup_stays_text(browser):
    reply = PROSE + "\n\n".join(HOSTILE)
    with saying(reply) as server, visiting(browser, server) as page:
        ask(page, HOSTILE[1])
        expect(finished_answer(page).locator(".remark")).to_contain_text(f"{len(reply.encode())} tokens")
        answer = last_answer(page).locator(".answer")
        for selector, texts in {
            "h3": ["Title"],
            "strong em": ["and"],
            "code": ["a < b", "<b>bold</b>\n\n# not a title"],
            "pre .keyword": ["b", "b"],
            "ol > li > ul": ["Inner"],
            "td": ["1", "2"],
            "script, img, b": [],
        }.items():
            assert answer.locator(selector).all_text_contents() == texts
        assert answer.locator("> p").all_text_contents()[-len(HOSTILE) :] == HOSTILE
        links = [link.get_attribute("href") for link in answer.locator("a").all()]
        assert links == ["https://example.com/a_(b)", "https://example.com/pixel.png"]
        assert page.locator(".said").text_content() == HOSTILE[1] == page.locator("#chats .title").text_content()
        assert page.evaluate("window.ran") is None


def test_maths_is_typeset_and_the_rest_is_as_typed(page):
    typed = [r"C:\Users\me\.ssh", "2**3 + 4**2"]
    structures = ["- a\n\t- b", "Code:", "    if a:\n        b", "[a [b] c](https://example.com/(d))"]
    answer = show(page, "Hello", "\n\n".join([*typed, r"$\hat{y}_{i}$ and \( E = mc^2 \)", *structures]))
    assert answer.locator("> p").all_inner_texts()[:2] == typed
    y, i, c, two = (answer.locator(each).bounding_box() for each in ("mover mi", "msub > mrow", "msup mi", "msup mn"))
    assert i["y"] + i["height"] / 2 > y["y"] + y["height"] / 2
    assert two["y"] < c["y"]
    assert answer.locator("ul ul").all_text_contents() == ["b"]
    assert answer.locator("pre").inner_text() == "if a:\n    b"
    expect(answer.get_by_role("link", name="a [b] c")).to_have_attribute("href", "https://example.com/(d)")


def test_every_heading_is_larger_than_the_text(page):
    answer = show(page, "Hello", "".join(f"{'#' * level} Title\n" for level in range(1, 7)) + "Text")
    *headings, text = answer.locator("> *").evaluate_all(
        "(all) => all.map((it) => parseFloat(getComputedStyle(it).fontSize))"
    )
    assert len(headings) == 6
    assert headings[0] > headings[1] > headings[2] > headings[3] >= headings[5] > text


def test_code_is_copied_while_its_list_grows(browser):
    reply = "1. Run:\n   ```sh\n   ls -l\n   ```\n" + "2. More\n" * 2000
    with saying(reply, 0.0005) as server, visiting(browser, server, permissions=["clipboard-read"]) as page:
        page.set_viewport_size({"width": 900, "height": 3000})
        ask(page, "Hello")
        items = last_answer(page).locator("li")
        expect(items.nth(1)).to_be_visible()
        page.locator(".code button").hover()
        page.mouse.down()
        expect(items.nth(items.count() + 2)).to_be_visible()
        page.mouse.up()
        expect(page.locator(".code button")).to_have_text("Copied")
        assert page.evaluate("navigator.clipboard.readText()") == "ls -l"


def test_a_long_answer_is_parsed_only_at_its_end_and_comes_out_as_if_parsed_whole(browser):
    reply = PROSE * (30_000 // len(PROSE.encode()))
    with saying(reply) as server, visiting(browser, server) as page:
        sizes = []
        page.on("request", lambda it: it.url.endswith("/markdown") and sizes.append(len(it.post_data_json["text"])))
        ask(page, "Hello")
        streamed = finished_answer(page).locator(".answer").inner_html()
        assert len(reply) <= sum(sizes) <= len(reply) + len(sizes) * len(PROSE)
        assert page.locator("#scroller").evaluate("(it) => it.scrollHeight - it.scrollTop - it.clientHeight") < 2
        page.reload()
        assert finished_answer(page).locator(".answer").inner_html() == streamed


def test_reasoning_is_open_and_formatted_while_it_streams_however_slow_the_first_parse(browser):
    with saying(f"<think>{'a ' * 50}**x** {'a ' * 10_000}", 0.002) as server, visiting(browser, server) as page:

        def take_an_hour(route):
            page.clock.fast_forward("01:00:00")
            route.continue_()

        page.clock.install()
        page.route("**/page/markdown", take_an_hour, times=1)
        ask(page, "Hello")
        expect(page.locator("article[aria-busy=true] .reasoning strong")).to_be_visible()


def test_reasoning_folds_away_when_the_answer_comes(browser):
    with saying(f"<think>So **x**. {'a' * 100}</think>Yes.", 0.002) as server, visiting(browser, server) as page:
        ask(page, "Hello")
        expect(finished_answer(page).locator(".answer")).to_have_text("Yes.")
        expect(page.locator(".reasoning")).to_be_hidden()
        page.get_by_text("Reasoning", exact=True).click()
        expect(page.locator(".reasoning")).to_have_text(f"So x. {'a' * 100}", use_inner_text=True)


def test_text_is_shown_as_written_while_the_server_cannot_parse_it(page):
    show(page, "Hello", "**Bold**\nnext")
    page.context.set_offline(True)
    press(page, "New chat")
    press(page, "Hello")
    assert page.locator(".answer").inner_text() == "**Bold**\nnext"
    page.context.set_offline(False)
    expect(page.locator(".answer strong")).to_have_text("Bold")


def test_it_fits_a_phone_in_light_and_dark(browser, endless):
    grounds = set()
    for scheme in ("light", "dark"):
        with visiting(browser, endless, **PHONE, color_scheme=scheme) as page:
            show(page, "x" * 200, f"{PROSE}$${'a + ' * 50}b$$ and ${'a + ' * 50}b$\n\n    {'y' * 200}")
            expect(page.locator("#context")).to_have_text(re.compile("tokens"))
            for view, part in (("Chat", "#scroller"), ("Cluster", "#cluster-view")):
                page.get_by_role("link", name=view, exact=True).tap()
                expect(page.locator(part)).to_be_visible()
                assert max(page.locator(each).evaluate("(it) => it.scrollWidth") for each in ("html", part)) <= 360
            grounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(grounds) == 2
