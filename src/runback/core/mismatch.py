"""The first place where an agent differs from its recording."""

from __future__ import annotations

from typing import Any

import msgspec


class Mismatch(msgspec.Struct, frozen=True):
    """The first place where the agent left its recording."""

    step: int | None
    """None when what differs is no step."""
    reason: str
    """`changed`, `extra`, `missing`, `reordered`, `files`, `world`, `seed` or `outcome`."""
    path: str | None
    expected: Any
    got: Any
    name: str | None = None

    def __str__(self) -> str:
        step = f"step {self.step} ({self.name})"
        field = f" at {self.path}" if self.path else ""
        when = f"before {step}" if self.step else "at the end"
        return {
            "changed": f"{step} changed{field}",
            "extra": f"{step} is extra: the recording has no such call here",
            "missing": f"{step} is missing: the agent did not make this call",
            "reordered": f"{step} came in another order",
            "files": f"the file {self.path} differs {when}",
            "world": f"{step} gets another answer today{field}",
            "seed": "random.seed was given another seed",
            "outcome": f"the outcome changed{field}",
        }[self.reason]
