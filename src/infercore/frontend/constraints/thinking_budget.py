"""Counts an answer's tokens of reasoning, and closes the reasoning when they are used up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

# A step may carry 15 drafts and be launched ahead, and must not cross the budget.
_MARGIN = 40
_LONGEST_CHARACTER, _LONGEST_GAP = 4, 64


@dataclass(frozen=True, kw_only=True)
class ThinkingBudget:
    """One answer's place in its reasoning. Reasoning that is opened again counts against the same budget.

    Attributes:
        left: How many more tokens it may have.
        closing: The tokens that are forced, which end with `closer`.
        pieces: Each token's bytes. `markers` has those of the special ones.
        tail: The end of the reasoning if `is_open`, and otherwise all that has come since it was last closed.
        forced: How many of `closing` have been forced.
        last_resort: The `closer` and `closing` for reasoning that is opened again after a forced close. They also begin
            the content, or a model could open it for ever.
    """

    left: int
    is_open: bool
    opener: bytes
    closer: bytes
    closing: Sequence[int]
    pieces: Sequence[bytes]
    markers: Mapping[int, bytes]
    tail: bytes = b""
    forced: int = 0
    last_resort: tuple[bytes, Sequence[int]] | None = None

    @property
    def is_near(self) -> bool:
        """Whether a token may soon be forced."""
        return self.left <= _MARGIN

    @property
    def forced_token(self) -> int | None:
        """The only token that may come next. A character that has been begun is finished first."""
        if not self.is_open or self.left > 0:
            return None
        is_whole = not self.tail.decode(errors="replace").endswith("\ufffd") or self.left <= 1 - _LONGEST_CHARACTER
        return self.closing[self.forced] if is_whole or self.forced else None

    def after(self, token: int) -> "ThinkingBudget | None":
        """Return None once the content has begun."""
        text = self.tail + (self.markers.get(token) or b"".join(self.pieces[token : token + 1]))
        left, forced = self.left - self.is_open, self.forced + (self.forced_token is not None)
        if self.is_open:
            before, is_closed, text = text.partition(self.closer)
            if not (is_closed or forced == len(self.closing)):
                return replace(self, left=left, tail=before[-len(self.closer) - _LONGEST_CHARACTER :], forced=forced)
        if forced and self.last_resort:
            closer, closing = self.last_resort
            return replace(self, left=left, is_open=False, tail=text, forced=0, closer=closer, closing=closing)
        if text.lstrip().startswith(self.opener):
            return replace(self, left=left, is_open=True, tail=b"", forced=0)
        may_open = self.opener.startswith(text.lstrip()) and len(text) <= len(self.opener) + _LONGEST_GAP
        return replace(self, left=left, is_open=False, tail=text, forced=0) if may_open else None
