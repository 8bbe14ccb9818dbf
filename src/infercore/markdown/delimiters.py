"""markdown-it's rules for finding TeX between `$`, `$$`, `\\( \\)` and `\\[ \\]`.

mdit-py-plugins has such rules, but they pair the dollars of prices and shell variables, even across a code span, and
so delete them. These take a pair of delimiters for maths only if what is between them looks like it.
"""

import re

from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.table import getLine
from markdown_it.rules_inline import StateInline

_TEX = r"(?:\\.|[^\\$`]){1,5000}?"
_DISPLAY = re.compile(
    rf"(?<!\$)\$\$(?![),])(?P<a>{_TEX})\$\$(?!\$)\n?"
    rf"|\\\[(?=\s|(?:(?!\\\]).){{0,200}}(?:[=^_+<>]|\\\w))(?P<b>{_TEX})\\\]\n?",  # which leaves out \[1\] and \[a-z\]
    re.DOTALL,
)
_INLINE = re.compile(
    rf"\\\((?P<a>{_TEX})\\\)"
    rf"|(?<!\$)\$(?=[\\^_])(?P<b>{_TEX})(?<!\s)\$"  # it may touch a word, as in H$_2$O
    rf"|(?<![\d$])\$(?!\s)(?P<c>{_TEX})(?<!\s)\$(?:(?![0-9A-Za-z_{{($])|(?=(?:th|s)\b))"  # not $5-$10 or $HOME/$USER
    r"|(?<![\d$])\$ (?P<d>\w|[^\n$`]{0,200}[=^\\][^\n$`]{0,200}) \$(?!\d)",
    re.DOTALL,
)
_SED = re.compile(r"\bs/\S*$")
_LONGEST_COMMAND = 80
_OPENING = re.compile(r"(\$\$|\\\[)(?:$|.*[\\^_=])")
_CLOSING = {"$$": "$$", "\\[": "\\]"}


def inline_maths(state: StateInline, silent: bool) -> bool:
    source, start = state.src, state.pos
    if source[start] not in "$\\" or _SED.search(source, max(start - _LONGEST_COMMAND, 0), start):
        return False
    found = _DISPLAY.match(source, start, state.posMax) or _INLINE.match(source, start, state.posMax)
    if found is None:
        return False
    if not silent:
        token = state.push("display_maths" if found.re is _DISPLAY else "maths", "", 0)
        token.content, token.markup = found[found.lastgroup or 0], found[0]
    state.pos = found.end()
    return True


def maths_lines(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Make one paragraph of display maths that has several lines, so that `- x` or `=` in it is no list or heading."""
    first = getLine(state, start).strip()
    opening = _OPENING.match(first)
    if opening is None or (closing := _CLOSING[opening[1]]) in first[2:] or state.is_code_block(start):
        return False
    if silent:
        return True
    lines, environments = [first], first.count("\\begin")
    for line in (getLine(state, number).strip() for number in range(start + 1, end)):
        if line.startswith("```") or not (line or environments):
            break
        lines.append(line)
        environments += line.count("\\begin") - line.count("\\end")
        if closing in line:
            break
    state.line = start + len(lines)
    state.push("paragraph_open", "p", 1).map = [start, state.line]
    text = state.push("inline", "", 0)
    text.content, text.children = "\n".join(lines), []
    state.push("paragraph_close", "p", -1)
    return True
