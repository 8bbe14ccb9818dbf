"""Measures how smoothly the web page shows an answer of 32,000 characters, which is about 8,000 tokens.

Run it from the repository's root, with nothing else running: python -m benchmarks.page
"""

import argparse
from importlib import import_module
from itertools import pairwise
from statistics import quantiles
from typing import Any

_CHARACTERS = 32_000
_CODE = 'def mean(values: list[float]) -> float:\n    return sum(values) / max(len(values), 1)  # not "0"\n\n'
_ITEM = "- The **keeper** mended the `lamp`, and wrote $x_i^2$ in the log.\n"
_SECTION = f"## Day\n\n{'The keeper mended the lamp. ' * 9}\n\n{_ITEM * 3}\n```py\n{_CODE}```\n\n"
_SHAPES = {
    "Prose, lists, maths and code": ("", _SECTION),
    "One code block": ("```python\n", _CODE),
    "One list": ("", _ITEM),
}
# The times of each frame, and of each in which the answer had changed.
_WATCH = """() => new Promise((resolve) => {
    const frames = [], changes = [];
    let hasChanged = false;
    const all = { subtree: true, childList: true, characterData: true };
    new MutationObserver(() => (hasChanged = true)).observe(document.getElementById("messages"), all);
    const tick = (time) => {
        if (!document.querySelector("article[aria-busy=true]")) return resolve([frames, changes]);
        frames.push(time);
        if (hasChanged) changes.push(time);
        hasChanged = false;
        requestAnimationFrame(tick);
    };
    requestAnimationFrame(tick);
})"""


def _gaps(times: list[float]) -> str:
    gaps = [later - earlier for earlier, later in pairwise(times)]
    cuts = quantiles(gaps, n=100)
    return f"{cuts[49]:.0f}, {cuts[98]:.0f} and {max(gaps):.0f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay", type=float, default=0.0001, help="the dummy's seconds for each layer of a character")
    delay = parser.parse_args().delay
    chromium: Any = import_module("tests.support.browser")
    processes: Any = import_module("tests.support.processes")
    print("| Answer | Characters a second | Between frames: median, 99th percentile, longest | Between updates |")
    print("|---|---|---|---|")
    with chromium.chromium() as browser:
        for name, (start, unit) in _SHAPES.items():
            reply = start + unit * (_CHARACTERS // len(unit))
            options = "--no-speculate", "--engine-option", f"reply={reply}", "--engine-option", f"delay={delay}"
            with processes.serving(*processes.STATEFUL, *options) as server, chromium.visiting(browser, server) as page:
                chromium.ask(page, "Go")
                frames, changes = page.evaluate(_WATCH)
            speed = 1000 * len(reply) / (frames[-1] - frames[0])
            print(f"| {name} | {speed:.0f} | {_gaps(frames)} | {_gaps(changes)} |", flush=True)


if __name__ == "__main__":
    main()
