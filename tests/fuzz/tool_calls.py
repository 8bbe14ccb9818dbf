"""The output parser. An input is a byte for the format, a byte of switches, and text that CUT divides into pieces."""

import json
import re
import time
import zlib

from infercore.frontend.chat.formats import FORMATS
from infercore.frontend.chat.parser import FormatParser, Reasoning

CUT = "\0"
THINK, END_THINK = "<think>", "</think>"
TYPES = {"x": {"type": "array"}, "s": {"type": ["string", "null"]}}
NAMES = {"f": {"properties": TYPES}, "g": {}}
WORDS = [
    *{marker for each in FORMATS for marker in each.markers},
    *(THINK, END_THINK, CUT, '"name": ', '"arguments": ', '"parameters": ', '"id": ', '"f"', "{}", "[]", "null"),
    *("NaN", "1e999", "\\ud83d", '\\"', "\u2003", "\x1c"),
]

_PARALLEL, _IS_THINKING, _MAY_THINK, _NO_TOOLS, _TIMED = (1 << bit for bit in range(5))


def seeds():
    calls = [("f", {"x": ["é</tool_call>", 1.5, None], "s": "a", "n": 1}), ("g", {})]
    for index, each in enumerate(FORMATS):
        for text in (each.write(calls), f"{THINK}Hm {END_THINK} So{CUT}{each.write(calls[1:])}{CUT} and <to"):
            yield bytes([index, _PARALLEL | _MAY_THINK]) + text.encode()


def check(data):
    if len(data) < 2:
        return
    tool_format, switches = FORMATS[data[0] % len(FORMATS)], data[1]
    pieces = data[2:].decode(errors="replace").split(CUT)
    text = "".join(pieces)
    whole = reasoning, content, calls = _read(tool_format, switches, [text])
    assert _read(tool_format, switches, pieces) == whole
    assert _read(tool_format, switches, [*text, ""]) == whole
    for name, arguments in calls:
        assert name in NAMES
        assert isinstance(json.loads(arguments.encode(), parse_constant=int), dict)  # `int` refuses NaN and Infinity
    assert switches & _PARALLEL or len(calls) <= 1
    is_plain = not (calls or switches & (_IS_THINKING | _MAY_THINK) or tool_format.filler)
    if is_plain and not re.search(r"\[\s*\]", text):  # a list of no calls is left out
        assert (reasoning, content) == ("", text)
    if switches & _TIMED and len(pieces) > 1 and pieces[1] and zlib.crc32(data) % 256 == 0:  # it is slow, so it is rare
        short, long = (_seconds(tool_format, switches, pieces, length) for length in (2**13, 2**16))
        assert long < 0.25 + 3 * 8 * short, f"Eight times the text took {long:.2f} s, after {short:.2f} s."


def _read(tool_format, switches, pieces):
    parser = FormatParser(
        tool_format,
        Reasoning(*tool_format.reasoning or ()) if switches & (_MAY_THINK | _IS_THINKING) else None,
        {} if switches & _NO_TOOLS else NAMES,
        parallel=bool(switches & _PARALLEL),
        is_thinking=bool(switches & _IS_THINKING),
    )
    parts = [*map(parser.push, pieces[:-1]), parser.push(pieces[-1], is_last=True)]
    calls = [(call.name, call.arguments) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


def _seconds(tool_format, switches, pieces, length):
    """The CPU time for an answer that repeats its second piece, as a model does that is caught in a loop."""
    first, repeated, *rest = pieces
    text = first + repeated * (length // len(repeated)) + "".join(rest)
    started = time.process_time()
    _read(tool_format, switches, [text[start : start + 16] for start in range(0, len(text), 16)] or [""])
    return time.process_time() - started
