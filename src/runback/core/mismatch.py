"""A difference between what an agent does and what its recording says."""

from __future__ import annotations

from typing import Any

import msgspec


class Mismatch(msgspec.Struct, frozen=True):
    """A place where the agent differs from its recording.

    Attributes:
        step: The recorded step's number, or None if the difference is not in a step.
        reason: How it differs. A step is `changed`, `extra`, `missing` or `reordered`. Otherwise
            the workspace's `files` differ, or a read's live result (`world`), the random `seed`,
            or the run's `outcome`.
        path: The field or file that differs, if there is a single one.
        expected: What the recording has there.
        got: What the agent produced.
        name: The step's name.
    """

    step: int | None
    reason: str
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
            "world": f"{step} now gives another result{field}",
            "seed": "random.seed was given another seed",
            "outcome": f"the outcome changed{field}",
        }[self.reason]
