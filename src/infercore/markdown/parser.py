"""markdown-it, set up so that the characters which a model meant as text stay in the text.

CommonMark deletes the backslash in `me\\.ssh`, the stars in `2**3 + 4**2`, reference definitions, and a table's
surplus cells. Models seldom mean any of that, so the rules here are stricter about what is markup.
"""

import re
import string

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, paragraph, table
from markdown_it.rules_block.table import escapedSplit, getLine
from markdown_it.rules_inline import StateInline, emphasis
from mdit_py_plugins.dollarmath import dollarmath_plugin

_DEEPEST = 40  # markdown-it drops whatever is nested deeper than its own limit, which is 100
_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_ESCAPABLE = frozenset("*_`$|#~")
_PATH = re.compile(r"(?:\b[A-Za-z]:|\\[A-Za-z0-9])\S*$")  # what comes before a backslash in a path, or a regex
_LONGEST_PATH = 260
_BRACKETED_MATHS = re.compile(r"\\\((.{1,2000}?)\\\)|\\\[(?=\s|[^\]]{0,2000}[=^_]|\\[a-z])(.{1,2000}?)\\\]", re.DOTALL)
_DISPLAY_ENDS = {"$$": "$$", "\\[": "\\]"}
_OPERANDS = frozenset(string.ascii_letters + string.digits)


class Parser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default", {"linkify": True})
        self.use(dollarmath_plugin, allow_space=False, allow_digits=False, double_inline=True)
        self.disable(["entity", "reference", "newline", "math_block"])
        self.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # type: ignore[union-attr]  # or setup.py is one
        self.block.ruler.at("table", _whole_table, {"alt": ["paragraph"]})
        self.block.ruler.before("table", "too_deep", _too_deep)
        self.block.ruler.before("fence", "display_maths", _display_maths, {"alt": ["paragraph", "blockquote", "list"]})
        self.inline.ruler.at("escape", _backslash)
        self.inline.ruler.at("emphasis", _emphasis)

    def validateLink(self, url: str) -> bool:  # noqa: N802
        return bool(_SAFE_LINK.match(url))

    def normalizeLinkText(self, link: str) -> str:  # noqa: N802
        return link


def _too_deep(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    return state.level > _DEEPEST and paragraph(state, start, end, silent)


def _whole_table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A row with more cells than the header keeps them, in its last cell."""
    first = len(state.tokens)
    if not table(state, start, end, silent):
        return False
    rows: dict[int, list[int]] = {}
    for index, token in enumerate(state.tokens[first:], first):
        if token.type == "inline" and token.map:
            rows.setdefault(token.map[0], []).append(index)
    for line, kept in rows.items():
        cells = escapedSplit(getLine(state, line).strip().removeprefix("|"))
        if any(cells[len(kept) :]):
            state.tokens[kept[-1]].content = "|".join(cells[len(kept) - 1 :]).removesuffix("|").strip()
    return True


def _display_maths(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Maths between lines of `$$`, or of `\\[` and `\\]`. Unlike the plugin's, it may follow a paragraph directly."""
    closing = _DISPLAY_ENDS.get(opening := getLine(state, start).strip())
    if closing is None or state.is_code_block(start):
        return False
    lines, is_closed = [], False
    for line in range(start + 1, end):
        if is_closed or not (text := getLine(state, line).strip()):
            break
        lines.append(text)
        is_closed = text == closing
    if not silent:
        token = state.push("math_block" if is_closed else "unclosed_math", "", 0)
        token.content, token.markup = "\n".join(lines[:-1] if is_closed else [opening, *lines]), opening
        state.line = start + 1 + len(lines)
        token.map = [start, state.line]
    return True


def _backslash(state: StateInline, silent: bool) -> bool:
    """It begins maths, or escapes a character that could be markup. Anywhere else it is text."""
    source, start = state.src, state.pos
    if source[start] != "\\":
        return False
    before, after = source[start - 1 : start], source[start + 1 : min(start + 2, state.posMax)]
    maths = _BRACKETED_MATHS.match(source, start, state.posMax)
    if maths and before not in (*_OPERANDS, "/", "^"):
        state.pos = maths.end()
        if not silent:
            token = state.push("math_inline" if maths[1] else "math_inline_double", "math", 0)
            token.content, token.markup = maths[1] or maths[2], maths[0][:2]
        return True
    is_in_path = _PATH.search(source, max(start - _LONGEST_PATH, 0), start)
    if is_in_path and source.startswith("**", start + 1):  # a folder in bold
        after = ""
    taken = after if after in string.punctuation else ""
    if not silent:
        state.pending += taken if taken in _ESCAPABLE and not is_in_path else f"\\{taken}"
    state.pos += 1 + len(taken)
    return True


def _emphasis(state: StateInline, silent: bool) -> bool:
    """Stars that could be arithmetic, a wildcard or a pointer are text, as are the underscores of `__init__`."""
    start, first = state.pos, len(state.delimiters)
    if not emphasis.tokenize(state, silent):
        return False
    run, before, after = (
        state.src[start : state.pos],
        state.src[start - 1 : start],
        state.src[state.pos : state.pos + 1],
    )
    is_text = run.startswith("__") or (len(run) == 1 and before in ("/", "\\"))
    may_open = not (before in (*_OPERANDS, *")]}") or after in (*")]},;",) or run + after == "*/" or before == after)
    may_close = not (after.isdigit() or after == "(" or (after in _OPERANDS and len(run) == 1))
    for delimiter in state.delimiters[first:]:
        delimiter.open &= may_open and not is_text
        delimiter.close &= may_close and not is_text
    return True
