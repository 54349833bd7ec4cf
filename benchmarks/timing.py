from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path


def timed(action: Callable[..., object], *arguments: object) -> float:
    """Returns milliseconds. Inside a replay, `perf_counter` would give the recording's times."""
    start = time.clock_gettime(time.CLOCK_MONOTONIC)
    action(*arguments)
    return (time.clock_gettime(time.CLOCK_MONOTONIC) - start) * 1000


def peak_megabytes() -> float:
    """Of this process alone: `ru_maxrss` starts from the size of the one that started it."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (headings, ["---"] * len(headings), *rows):
        print("|", " | ".join(map(_cell, row)), "|")
    print(flush=True)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
