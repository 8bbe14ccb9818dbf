"""The parser's tokens as the page's elements."""

from collections.abc import Iterator
from typing import Any

from markdown_it.tree import SyntaxTreeNode

from infercore.markdown import Node
from infercore.markdown.highlighting import highlighted
from infercore.markdown.maths import mathml
from infercore.markdown.parser import Parser

_OPEN_BLOCKS = 2  # the last may yet turn out to be part of the one before, as "2" after a list does


def render(parser: Parser, text: str) -> dict[str, Any]:
    """Return its `blocks`. More text cannot change the first `settled_blocks`, which take `settled_lines`."""
    try:
        blocks = SyntaxTreeNode(parser.parse(text)).children
        nodes = [node for block in blocks for node in _nodes(block)]
    except RecursionError:  # emphasis can be nested without limit
        nodes = [["p", {}, text]]
    settled = max(len(nodes) - _OPEN_BLOCKS, 0)
    lines = (blocks[settled].map or [0])[0] if settled else 0
    return {"blocks": nodes, "settled_blocks": settled, "settled_lines": lines}


def _children(parent: SyntaxTreeNode) -> list[Node]:
    return [node for child in parent.children for node in _nodes(child)]


def _nodes(node: SyntaxTreeNode) -> list[Node]:
    match node.type:
        case "text" | "text_special":
            return [node.content]
        case "inline":
            return _children(node)
        case "code_inline":
            return [["code", {}, node.content]]
        case "fence" | "code_block":
            return [_code(node.content.removesuffix("\n"), node.info.strip())]
        case "maths" | "display_maths":
            return [_maths(node)]
        case "link" | "image" if not (node.attrs.get("href") or node.attrs.get("src")):  # as in handlers[0]()
            return ["![" if node.type == "image" else "[", *_children(node), "]()"]
        case "link" | "image":  # an image is never loaded
            href = str(node.attrs.get("href") or node.attrs["src"])
            title = f"{node.attrs.get('title', '')} {href}".strip()
            attributes = {"href": href, "title": title, "target": "_blank", "rel": "noopener noreferrer"}
            return [["a", attributes, *(_children(node) or [href])]]
        case "heading":  # the page has the first two levels
            return [[f"h{min(int(node.tag[1]) + 2, 6)}", {}, *_children(node)]]
        case "ordered_list":
            return [["ol", {}, *_numbered(node.children)]]
        case "table":
            return [["div", {"class": "table"}, ["table", {}, *_children(node)]]]
        case "th" | "td" if "style" in node.attrs:  # the page's security policy allows no style attribute
            return [[node.tag, {"class": str(node.attrs["style"]).removeprefix("text-align:")}, *_children(node)]]
    return [[node.tag, {}, *_children(node)]]


def _numbered(items: list[SyntaxTreeNode]) -> Iterator[Node]:
    """Each has the number that it was given, unless that only repeats the one before."""
    for before, item in zip([None, *items], items, strict=False):
        yield ["li", {} if before and before.info == item.info else {"value": item.info}, *_children(item)]


def _code(code: str, info: str) -> Node:
    copy = ["button", {"type": "button", "class": "quiet", "data-action": "copy-code"}, "Copy"]
    lines: Node = ["pre", {"tabindex": 0}, ["code", {}, *highlighted(code, info.partition(" ")[0])]]
    return ["div", {"class": "code"}, ["div", {}, ["span", {}, info], copy], lines]


def _maths(node: SyntaxTreeNode) -> Node:
    is_display = node.type == "display_maths"
    if (formula := mathml(node.content, is_display=is_display)) is None:
        return node.markup
    return ["span", {"class": "maths display" if is_display else "maths", "title": node.markup.strip()}, formula]
