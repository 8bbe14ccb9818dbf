"""markdown-it, set up so that the characters which a model meant as text stay in the text.

CommonMark deletes the backslash in `me\\.ssh`, the stars in `2**3 + 4**2`, reference definitions, and a table's
surplus cells. Models seldom mean any of that, so the rules here are stricter about what is markup.
"""

import re
import string
from itertools import chain, repeat

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, paragraph, table
from markdown_it.rules_block.table import escapedSplit, getLine
from markdown_it.rules_inline import StateInline, emphasis

from infercore.markdown.delimiters import inline_maths, maths_lines

_DEEPEST = 40  # markdown-it drops whatever is nested deeper than its own limit, which is 100
_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_ESCAPABLE = frozenset("*_`$|#~")
_PATH = re.compile(r"(?:\b[A-Za-z]:|\\[A-Za-z0-9])\S*$")  # what comes before a backslash in a path, or a regex
_LONGEST_PATH = 260
_CELL = re.compile(r"((?:`[^`]*`|\$[^\s$][^$]*(?<!\s)\$|\\\||[^|])*)\|")  # a bar in code or maths does not end one
_NAME = re.compile(r"\w+?__")
_OPERANDS = frozenset(string.ascii_letters + string.digits)


class Parser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default", {"linkify": True})
        self.disable(["entity", "reference", "newline"])
        self.linkify.set({"fuzzy_link": False, "fuzzy_email": False})  # type: ignore[union-attr]  # or setup.py is one
        self.block.ruler.at("table", _whole_table, {"alt": ["paragraph"]})
        self.block.ruler.before("table", "too_deep", _too_deep)
        self.block.ruler.before("fence", "maths_lines", maths_lines, {"alt": ["paragraph", "blockquote", "list"]})
        self.inline.ruler.before("escape", "maths", inline_maths)
        self.inline.ruler.at("escape", _backslash)
        self.inline.ruler.at("emphasis", _emphasis)

    def validateLink(self, url: str) -> bool:  # noqa: N802
        return bool(_SAFE_LINK.match(url))

    def normalizeLinkText(self, link: str) -> str:  # noqa: N802
        return link


def _too_deep(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    return state.level > _DEEPEST and paragraph(state, start, end, silent)


def _whole_table(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A row with more cells than the header is cut again, and what is still over stays in its last cell."""
    first = len(state.tokens)
    if not table(state, start, end, silent):
        return False
    rows: dict[int, list[int]] = {}
    for index, token in enumerate(state.tokens[first:], first):
        if token.type == "inline" and token.map:
            rows.setdefault(token.map[0], []).append(index)
    for line, kept in rows.items():
        row = getLine(state, line).strip().removeprefix("|").removesuffix("|")
        if len(escapedSplit(row)) > len(kept):
            cells = _CELL.findall(f"{row}|")
            cells[len(kept) - 1 :] = ["|".join(cells[len(kept) - 1 :])]
            for index, cell in zip(kept, chain(cells, repeat("")), strict=False):
                state.tokens[index].content = cell.strip()
    return True


def _backslash(state: StateInline, silent: bool) -> bool:
    """It escapes a character that could be markup. Anywhere else it is text."""
    source, start = state.src, state.pos
    if source[start] != "\\":
        return False
    after = source[start + 1 : min(start + 2, state.posMax)]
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
    source, end = state.src, state.pos
    run, before, after = source[start:end], source[start - 1 : start], source[end : end + 1]
    is_text = _NAME.match(source, end) if run == "__" else len(run) == 1 and before in ("/", "\\")
    may_open = not (before in (*_OPERANDS, *")]}") or after in (*")]},;",) or run + after == "*/" or before == after)
    may_close = not (after.isdigit() or (len(run) == 1 and after in (*_OPERANDS, "(")))
    for delimiter in state.delimiters[first:]:
        if run == "**" and not (before + after).isascii():  # Chinese and Japanese have no spaces to go by
            delimiter.open, delimiter.close = bool(after.strip()), bool(before.strip())
        else:
            delimiter.open &= may_open and not is_text
            delimiter.close &= may_close and not is_text
    return True
