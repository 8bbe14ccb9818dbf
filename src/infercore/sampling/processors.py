"""How a plugin changes logits."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from infercore.contract import Array


@dataclass(frozen=True)
class LogitProcessor:
    """A request turns it on with `logit_processors={name: options}`. It runs where the last stage does.

    Attributes:
        apply: Takes float32 logits `(V,)`, which it may change in place, the ids `(T,)` of the prompt and the answer so
            far, the prompt's length, and the options. It returns the logits, and must depend on nothing else.
        check: Is given a request's options, and raises a ValueError to refuse them.
    """

    name: str
    apply: Callable[[Array, Array, int, Any], Array]
    check: Callable[[Any], object] = field(default=lambda _: None, kw_only=True)
