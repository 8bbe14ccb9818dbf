"""The Markdown table, printed a row at a time, with each row's verdict."""

import statistics

from benchmarks.figures import spread
from benchmarks.gpu_speed.rows import H100_BANDWIDTH, Row
from benchmarks.gpu_speed.subject import Device
from benchmarks.gpu_speed.timer import Timing


class Table:
    def __init__(self, device: Device) -> None:
        self._device, self._medians = device, dict[str | None, float]()
        self._scale = 1 if "H100" in device.name else device.bandwidth / H100_BANDWIDTH

    def begin(self) -> None:
        print(f"\n{self._device.name}: a copy moves {self._device.bandwidth / 1e9:,.0f} GB/s.", end=" ")
        if self._scale != 1:
            print(f"This is no H100, so targets for decoding one sequence are scaled by {self._scale:.3g}.", end=" ")
        print("llama.cpp's figures were recorded on an H100.")
        print("\n| Shape and work | Tokens/s | llama.cpp | Target | Verdict | Notes |\n" + "|---" * 6 + "|", flush=True)

    def add(self, row: Row, timing: Timing) -> None:
        self._medians[str(row)] = median = statistics.median(timing.values)
        target = self._target(row)[0]
        verdict = "VOID" if timing.is_void else "" if target is None else "met" if median >= target else "MISSED"
        figure = f"{spread(timing.values, 2)} times" if row.is_ratio else spread(timing.values, int(median < 1000))
        self._print(row, figure, verdict, "; ".join(timing.notes))

    def omit(self, row: Row, verdict: str, reason: str) -> None:
        self._print(row, "", verdict, " ".join(reason.replace("|", "/").split())[:200])

    def _target(self, row: Row) -> tuple[float | None, str]:
        if row.target is None:
            return None, ""
        if row.is_ratio:
            return row.target, f"{row.target} times"
        if row.baseline is None:
            target = row.target * (self._scale if (row.kind, row.sequences) == ("decode", 1) else 1)
            return target, f"{target:.0f}"
        share = f"{row.target:.0%} of greedy"
        if (greedy := self._medians.get(row.baseline)) is None:
            return None, share
        return row.target * greedy, f"{row.target * greedy:.0f}, {share}"

    def _print(self, row: Row, figure: str, verdict: str, notes: str) -> None:
        print(
            f"| {row} | {figure} | {row.llama_cpp or ''} | {self._target(row)[1]} | {verdict} | {notes} |", flush=True
        )
