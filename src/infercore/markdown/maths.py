"""TeX as MathML, which browsers typeset by themselves."""

import html
import re
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element

from infercore.markdown import Node

_MACRO = re.compile(r"\\(def|(re)?newcommand|newenvironment)")  # a few lines of them can expand to gigabytes
_COMMENT = re.compile(r"(?<!\\)%")
_ENVIRONMENT = re.compile(r"(\\(?:begin|end)\s*\{)(aligned|gathered|gather\*?)\}")
_ROW_SPACING = re.compile(r"(?<=\\\\)\[[-\d.]+[a-z]{2}\]")
_WITH_ROWS = re.compile(r"\\begin.*\\end|\\substack.*", re.DOTALL)
_ENTITY = re.compile(r"&#x[0-9A-Fa-f]+;")
_ESCAPE = re.compile(r"\\([%$&#_])")
# Those of layout. The rest could be a link, a style, or one of the page's own ids and classes.
_ATTRIBUTES = frozenset(
    {"accent", "accentunder", "columnalign", "display", "displaystyle", "fence", "form", "largeop", "linethickness"}
    | {"lspace", "mathvariant", "maxsize", "minsize", "movablelimits", "notation", "rspace", "scriptlevel", "stretchy"}
    | {"width"}
)


def mathml(tex: str, *, is_display: bool) -> Node | None:
    """Return None for TeX that cannot be typeset."""
    if _MACRO.search(tex) or not tex.strip():
        return None
    tex = _COMMENT.sub(r"\\%", tex)  # a model means per cent
    tex = _ENVIRONMENT.sub(lambda found: found[1] + ("align*}" if found[2] == "aligned" else "matrix}"), tex)
    tex = _ROW_SPACING.sub("", tex)
    if "\\\\" in _WITH_ROWS.sub("", tex):  # MathML Core has no line break
        tex = rf"\begin{{matrix}}{tex}\end{{matrix}}"
    try:
        return _node(convert_to_element(tex, display="block" if is_display else "inline"))
    except Exception:  # the converter's errors have no base class, and bad TeX also trips its own code
        return None


def _node(element: Element) -> Node:
    tag, text = element.tag, _ENTITY.sub(lambda found: html.unescape(found[0]), _ESCAPE.sub(r"\1", element.text or ""))
    attributes = {name: value for name, value in element.attrib.items() if name in _ATTRIBUTES}
    if tag == "mi" and text[1:] and text.startswith("\\"):
        raise ValueError(f"{text} is unknown.")
    if tag == "mi" and text in (":", ";", "±", "∓"):
        tag = "mo"
    elif tag == "mi" and len(text) > 1:
        attributes["class"] = "function"
    return [tag, attributes, *filter(None, [text]), *map(_node, element)]
