"""A benchmark's figures, as JSON or as a table."""

import json
from dataclasses import asdict, dataclass

from infercore.engine.sizes import format_size

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Level:
    """The medians at one concurrency. Speeds count the tokens of all sequences."""

    concurrency: int
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    first_token_s: float
    peak_host_bytes: int
    peak_device_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class Report:
    model: str
    random_weights: bool
    engine: str
    device: str | None
    device_name: str | None
    precision: str | None
    threads: int
    prompt_tokens: int
    new_tokens: int
    runs: int
    copy_bytes_per_s: float
    weight_bytes: int | None
    levels: tuple[Level, ...]

    @property
    def limit(self) -> float | None:
        """Steps a second, if a step did nothing but read the weights at the speed of a copy."""
        return self.copy_bytes_per_s / self.weight_bytes if self.weight_bytes else None

    def share_of_limit(self, level: Level) -> float | None:
        return self.limit and level.decode_tokens_per_s / level.concurrency / self.limit

    def to_json(self) -> str:
        levels = [asdict(level) | {"share_of_limit": self.share_of_limit(level)} for level in self.levels]
        figures = {"version": FORMAT_VERSION, **asdict(self), "limit_tokens_per_s": self.limit, "levels": levels}
        return json.dumps(figures, indent=2)

    def to_table(self) -> str:
        rows = [("Sequences", "Prefill tok/s", "Decode tok/s", "Of the limit", "First token", "Peak memory")]
        for level in self.levels:
            share, memory = self.share_of_limit(level), format_size(level.peak_host_bytes)
            if level.peak_device_bytes is not None:
                memory = f"{format_size(level.peak_device_bytes)} (host {memory})"
            rows.append(
                (
                    str(level.concurrency),
                    f"{level.prefill_tokens_per_s:,.1f}",
                    f"{level.decode_tokens_per_s:,.1f}",
                    "-" if share is None else f"{share:.0%}",
                    f"{level.first_token_s * 1000:,.1f} ms",
                    memory,
                )
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        return "\n".join([*self._heading(), "", *table])

    def _heading(self) -> list[str]:
        details = filter(None, (self.device_name or self.device, self.precision, f"threads: {self.threads}"))
        weights = " with random weights" if self.random_weights else ""
        limit = "The engine does not say how many bytes it reads, so there is no limit to show."
        if self.weight_bytes:
            limit = f"A token reads {self.weight_bytes / 1e9:,.3f} GB, so the limit is {self.limit:,.1f} tokens/s."
        return [
            f"{self.model}{weights} on the {self.engine} engine: {', '.join(details)}",
            f"{self.prompt_tokens} tokens in and {self.new_tokens} out. Runs for each median: {self.runs}.",
            f"Memory copies at {self.copy_bytes_per_s / 1e9:,.1f} GB/s. {limit}",
        ]
