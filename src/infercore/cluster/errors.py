"""What goes wrong between machines."""

from infercore.contract import InfercoreError

_LONGEST_TEXT = 600


class NodeError(InfercoreError):
    """Another machine refused a call, or sent something that makes no sense."""


class LinkError(NodeError):
    """Another machine cannot be reached, or no longer answers."""


def plain(text: str) -> str:
    """Make another machine's words fit to be logged: one line, of a bounded length, with no control characters."""
    return "".join(character if character.isprintable() else " " for character in text[:_LONGEST_TEXT]).strip()
