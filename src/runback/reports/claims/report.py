"""The report of `claims`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import msgspec

MATCH, DRIFT, UNVERIFIABLE = "match", "drift", "unverifiable"
CAVEAT = "A binding makes evidence inspectable. It does not make it true."


class Evidence(msgspec.Struct, frozen=True):
    """A place in a receipt."""

    run: str
    step: int
    name: str
    status: str
    path: str
    """It starts with `output`, `input` or `error`, or is `status`."""
    hash: str | None
    """Of the whole value in which the path lies. For `status`, of the step's input."""
    value: Any = None
    """What is at the path, if that is a single field."""


class Claim(msgspec.Struct, frozen=True):
    text: str
    kind: str
    """`claim` if the agent made it with `claim()`. Otherwise a part of the final answer: `amount`,
    `id`, `date`, `quotation` or `action`; or `answer` if that cannot be read."""
    verdict: str
    reason: str
    evidence: Evidence | None = None
    step: int | None = None
    """The `claim` step."""


class Claims(msgspec.Struct, frozen=True):
    """What a run's agent said, and what backs it."""

    run: str
    verdict: str
    """The worst of the claims' verdicts, and `unverifiable` if there is nothing to check."""
    claims: tuple[Claim, ...]
    answer: str | None
    """Where the final answer was found: `value`, `reply` or `stdout`."""
    live: bool

    def to_json(self) -> dict[str, Any]:
        return {**msgspec.to_builtins(self), "caveat": CAVEAT}


def worst(verdicts: Iterable[str]) -> str:
    return min(verdicts, key=(DRIFT, UNVERIFIABLE, MATCH).index, default=UNVERIFIABLE)
