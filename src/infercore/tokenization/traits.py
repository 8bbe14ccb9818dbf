"""What a tokenizer may know about chats, beyond the `Tokenizer` protocol."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from infercore.contract import Tokenizer


@dataclass(frozen=True, kw_only=True)
class ChatTraits:
    """A tokenizer has these as its `chat_traits`.

    Attributes:
        escape: Rewrites text so that `encode` finds no special token in it.
        special_tokens: Their ids, by their text.
        response_template: The checkpoint's, unchecked.
    """

    escape: Callable[[str], str] = str
    special_tokens: Mapping[str, int] = field(default_factory=dict)
    response_template: object = None


def chat_traits(tokenizer: Tokenizer) -> ChatTraits:
    return getattr(tokenizer, "chat_traits", None) or ChatTraits()
