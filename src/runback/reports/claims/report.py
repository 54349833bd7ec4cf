"""The report of a claims check."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import msgspec

from runback.query.formatting import count

MATCH = "match"
DRIFT = "drift"
UNVERIFIABLE = "unverifiable"
CAVEAT = (
    "This check is a heuristic over English text, and can miss or misread a claim. A match means "
    "that a step's result agrees with the claim, not that the claim is true."
)
_ANSWERS = {
    "value": "the value that the agent returned",
    "reply": "the model's last reply",
    "stdout": "what the agent printed",
}


class Evidence(msgspec.Struct, frozen=True):
    """The place in a step's record on which a verdict rests."""

    run: str
    step: int
    name: str
    status: str
    path: str
    """The path starts with `output`, `input` or `error`, or is `status`."""
    hash: str | None
    """The hash of the whole value that holds the path. For `status`, that of the step's input."""
    value: Any = None
    """What is at the path, if that is a single field."""


class Claim(msgspec.Struct, frozen=True):
    """One thing that the agent said, and the verdict on it."""

    text: str
    kind: str
    """`claim` if the agent made it with `claim()`. Otherwise a part of the final answer: `amount`,
    `id`, `date`, `quotation` or `action`; or `answer` if that cannot be read."""
    verdict: str
    reason: str
    evidence: Evidence | None = None
    step: int | None = None
    """The number of the `claim` step, if the agent called `claim()`."""


class Claims(msgspec.Struct, frozen=True):
    """What an agent said and which step results support it, as `Journal.claims` returns them.

    The check is a heuristic over English text. It covers the `claim()` calls and the final answer,
    and not the earlier turns of a conversation.

    Attributes:
        run: The id of the run.
        verdict: The worst verdict of any claim, or `unverifiable` if there is nothing to check.
        claims: Each claim, with its verdict and evidence.
        answer: Where the final answer was found: `value`, `reply` or `stdout`. None if nowhere.
        live: Whether the claims were also checked against a live replay.
    """

    run: str
    verdict: str
    claims: tuple[Claim, ...]
    answer: str | None
    live: bool

    def to_json(self) -> dict[str, Any]:
        """Returns the report as `runback claims --json` prints it."""
        return {**msgspec.to_builtins(self), "caveat": f"{what_was_checked(self)} {CAVEAT}"}


def what_was_checked(claims: Claims) -> str:
    """Says in a sentence or two which parts of the run the check covered."""
    parts = []
    if claims.answer:
        parts.append(f"the final answer ({_ANSWERS[claims.answer]})")
    explicit = sum(claim.kind == "claim" for claim in claims.claims)
    if explicit:
        parts.append(count(explicit, "claim() call"))
    if not parts:
        return "Nothing was checked: the run has no readable final answer and no claim() call."
    return f"Checked {' and '.join(parts)}. Other turns were not checked."


def worst(verdicts: Iterable[str]) -> str:
    return min(verdicts, key=(DRIFT, UNVERIFIABLE, MATCH).index, default=UNVERIFIABLE)
