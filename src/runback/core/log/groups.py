"""Groups of runs: the links between producers and consumers, and the plan of a joint rollback."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote, unquote

import msgspec

from runback.core.credentials import GROUP_TOKEN
from runback.core.values.hashing import digest_of

WHOLE = 0
"""In place of a step's number: a producer's final result, or a consumer's own input."""


class Link(NamedTuple):
    """Step `taken` of the run `taker` consumed what step `given` of the run `giver` produced."""

    giver: str
    given: int
    taker: str
    taken: int
    is_undone: bool = False
    """Whether either step has been rolled back."""

    @property
    def source(self) -> str:
        part = "the answer" if self.given == WHOLE else f"step {self.given}"
        return f"{part} of run {self.giver}"


def lost_start(run: str, links: Iterable[Link]) -> Link | None:
    """Returns the link that started the run, if it was rolled back and not made again.

    Resuming such a run would act on work that has been undone.
    """
    starts = [link for link in links if (link.taker, link.taken) == (run, WHOLE)]
    if starts and all(link.is_undone for link in starts):
        return starts[-1]
    return None


class Token(NamedTuple):
    """Names the step that sends a message. It travels with the message, as text."""

    run: str
    step: int
    epoch: int
    seal: str
    """A hash that distinguishes the run from one with the same id in another store."""

    @classmethod
    def of(cls, run: str, started: int, step: int, epoch: int) -> Token:
        seal = digest_of(f"{run} {started} {step} {epoch}".encode())[1:7].hex()
        return cls(run, step, epoch, seal)

    @classmethod
    def parse(cls, text: object) -> Token | None:
        found = GROUP_TOKEN.fullmatch(text.strip()) if isinstance(text, str) else None
        if found is None:
            return None
        run = unquote(found[4])
        if not run.isprintable():
            return None
        return cls(run, int(found[1]), int(found[2]), found[3])

    def is_of(self, started: int) -> bool:
        """Whether the token belongs to the run with its id that started at this time."""
        return self == Token.of(self.run, started, self.step, self.epoch)

    def __str__(self) -> str:
        return f"rb1.{self.step}.{self.epoch}.{self.seal}.{quote(self.run, safe='')}"


class RollbackRound(NamedTuple):
    """One stage of a group's rollback: this run undoes its effects back to step `floor`."""

    run: str
    floor: int


class GroupRollbackPlan(msgspec.Struct, frozen=True):
    """A group's rollback. It holds all that another process needs to finish it."""

    target: str
    asked: str | None
    """The position that the caller asked for."""
    cut: dict[str, int]
    """For each run that is rolled back, the first step to undo."""
    causes: dict[str, str]
    """For each run except the target, the undone work that it had consumed."""
    turns: tuple[RollbackRound, ...]
