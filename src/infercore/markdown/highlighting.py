"""Syntax highlighting, as spans with a few classes that the page's themes colour."""

from functools import cache
from itertools import groupby
from typing import Any

from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String, is_token_subtype
from pygments.util import ClassNotFound

from infercore.markdown import Node

_CLASSES = {
    "comment": (Comment,),
    "keyword": (Keyword, Operator.Word, Name.Tag, Generic.Deleted),
    "string": (String, Generic.Inserted),
    "constant": (Number, Name.Constant, Name.Builtin, Name.Attribute),
    "definition": (Name.Function, Name.Class, Name.Decorator, Generic.Heading, Generic.Subheading),
}


def highlighted(code: str, language: str) -> list[Node]:
    """Code stays plain if its language is unknown, or if the lexer would change any of it."""
    try:
        lexer = get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return [code]

    groups = groupby(lexer.get_tokens(f"{code}\n"), key=lambda token: _class_of(token[0]))
    runs = [(name, "".join(text for _, text in tokens)) for name, tokens in groups]
    if "".join(text for _, text in runs) != f"{code}\n":
        return [code]
    runs[-1] = runs[-1][0], runs[-1][1].removesuffix("\n")
    return [["span", {"class": name}, text] if name else text for name, text in runs if text]


@cache
def _class_of(kind: Any) -> str:
    return next((name for name, kinds in _CLASSES.items() if any(is_token_subtype(kind, each) for each in kinds)), "")
