"""What a check has to say."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """A `problem` stops something that was asked for. A `warning` costs speed, or may matter later."""

    verdict: Literal["ok", "warning", "problem"]
    subject: str
    text: str
    remedy: str = ""
