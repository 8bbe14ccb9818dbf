"""The rows of the table: each one's work, and its figures on an H100 in tokens a second."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

H100_BANDWIDTH = 2.86e12
SAMPLED = {"temperature": 0.7, "top_p": 0.9}
PENALTY = SAMPLED | {"repetition_penalty": 1.05}


@dataclass(frozen=True)
class Model:
    """`shape` is the option that names its folder."""

    name: str
    shape: str
    quantize: str = "none"


@dataclass(frozen=True)
class Row:
    """A row of the kind `drafts` or `no drafts` is a ratio, to the same request without speculation.

    Attributes:
        greedy: The work of the model's row of which `target` is a share, if it is one.
    """

    model: Model
    work: str
    sequences: int = 1
    llama_cpp: float | None = None
    target: float | None = None
    kind: Literal["decode", "prefill", "http", "drafts", "no drafts"] = "decode"
    prompt_tokens: int = 128
    new_tokens: int = 256
    controls: Mapping[str, Any] = field(default_factory=dict, hash=False)
    greedy: str | None = None

    def __str__(self) -> str:
        return f"{self.model.name}, {self.work}"

    @property
    def baseline(self) -> str | None:
        return self.greedy and f"{self.model.name}, {self.greedy}"

    @property
    def is_ratio(self) -> bool:
        return self.kind in ("drafts", "no drafts")

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.new_tokens


def _decode(model: Model, sequences: int, llama_cpp: float | None = None, target: float | None = None) -> Row:
    return Row(model, f"{sequences} sequence{'s' * (sequences > 1)}", sequences, llama_cpp, target)


def _with_controls(greedy: Row, share: float) -> list[Row]:
    return [greedy] + [
        Row(greedy.model, f"{greedy.work}, {name}", greedy.sequences, target=share, controls=each, greedy=greedy.work)
        for name, each in (("sampled", SAMPLED), ("penalty", PENALTY))
    ]


def _http(model: Model, streams: int, target: float | None = None) -> Row:
    return Row(model, f"HTTP, {streams} streams", streams, None, target, "http", prompt_tokens=256, new_tokens=128)


def _speculation(model: Model, right: float | None = None, none: float | None = None) -> list[Row]:
    """A bias makes the answer one token over and over. At a temperature of 1, random weights never repeat."""
    return [
        Row(model, "speculation, drafts are right", target=right, kind="drafts", controls={"logit_bias": {1000: 100}}),
        Row(model, "speculation, no drafts", target=none, kind="no drafts", controls={"temperature": 1, "seed": 0}),
    ]


_LARGE, _SMALL, _HYBRID = Model("8B bf16", "large"), Model("1B bf16", "small"), Model("Qwen3.5-2B bf16", "hybrid")
_INT8, _INT4 = Model("8B int8", "large", "int8"), Model("8B int4", "large", "int4")
_MOE, _MOE_INT4 = Model("MoE bf16", "moe"), Model("MoE int4", "moe", "int4")
ROWS = (
    *_with_controls(_decode(_LARGE, 1, 169, 175), 0.95),
    Row(_LARGE, "decode after 16,384 tokens", 1, 142, 155, prompt_tokens=16_384),
    Row(_LARGE, "prefill of 16,384 tokens", 1, 20_100, 26_000, "prefill", prompt_tokens=16_384, new_tokens=1),
    _decode(_LARGE, 8, 925),
    *_with_controls(_decode(_LARGE, 64, 5_350, 9_000), 0.9),
    _decode(_LARGE, 256, None, 18_000),
    _http(_LARGE, 64),
    _http(_LARGE, 256, 7_000),
    *_speculation(_LARGE, 2.5, 0.97),
    _decode(_INT8, 1, 226, 280),
    _decode(_INT4, 1, 306, 340),
    _decode(_INT4, 64, 4_420, 7_000),
    *_with_controls(_decode(_SMALL, 1, 721, 850), 0.85),
    _decode(_SMALL, 64),
    _decode(_SMALL, 256, None, 45_000),
    _http(_SMALL, 256),
    *_speculation(_SMALL),
    _decode(_MOE, 1, 633, 650),
    _decode(_MOE, 64, 6_450, 7_000),
    *(_decode(model, sequences) for model in (_MOE_INT4, _HYBRID) for sequences in (1, 64)),
)


def pick(pattern: str, *, tiny: bool = False) -> list[Row]:
    """Return the rows whose names match, and the greedy rows that their targets need."""
    names = {name for row in ROWS if re.search(pattern, str(row)) for name in (str(row), row.baseline)}
    return [_shrunk(row) if tiny else row for row in ROWS if str(row) in names]


def _shrunk(row: Row) -> Row:
    sequences = min(row.sequences, max(row.sequences // 16, 2))
    prompt_tokens = min(row.prompt_tokens // 4, 512)
    return replace(row, sequences=sequences, prompt_tokens=prompt_tokens, new_tokens=-(-row.new_tokens // 8))
