"""Runs that work together: what one took from another, and what was decided about them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote, unquote

import msgspec

from runback.core.credentials import GROUP_TOKEN
from runback.core.values.hashing import digest_of

WHOLE = 0
"""In place of a step: a giver's answer, or what a taker was started with."""


class Link(NamedTuple):
    """Step `taken` of the taker consumed what step `given` of the giver sent."""

    giver: str
    given: int
    taker: str
    taken: int
    is_undone: bool = False
    """Whether a rollback has taken either step back."""

    @property
    def source(self) -> str:
        part = "the answer" if self.given == WHOLE else f"step {self.given}"
        return f"{part} of run {self.giver}"


def lost_start(run: str, links: Iterable[Link]) -> Link | None:
    """What the run was started by, if that has been rolled back and nothing has asked for it since.
    To resume it would be to act on undone work."""
    starts = [link for link in links if (link.taker, link.taken) == (run, WHOLE)]
    return starts[-1] if starts and all(link.is_undone for link in starts) else None


class Token(NamedTuple):
    """Names the step that sends a message. It travels with the message, as text."""

    run: str
    step: int
    epoch: int
    seal: str
    """Tells it from the token of a run with the same id in another store."""

    @classmethod
    def of(cls, run: str, started: int, step: int, epoch: int) -> Token:
        seal = digest_of(f"{run} {started} {step} {epoch}".encode())[1:7].hex()
        return cls(run, step, epoch, seal)

    @classmethod
    def parse(cls, text: object) -> Token | None:
        found = GROUP_TOKEN.fullmatch(text.strip()) if isinstance(text, str) else None
        if found is None or not (run := unquote(found[4])).isprintable():
            return None
        return cls(run, int(found[1]), int(found[2]), found[3])

    def is_of(self, started: int) -> bool:
        return self == Token.of(self.run, started, self.step, self.epoch)

    def __str__(self) -> str:
        return f"rb1.{self.step}.{self.epoch}.{self.seal}.{quote(self.run, safe='')}"


class Turn(NamedTuple):
    """The run undoes its effects from the latest down to step `floor`."""

    run: str
    floor: int


class GroupRollbackPlan(msgspec.Struct, frozen=True):
    """A group's rollback. It holds all that another process needs to finish it."""

    target: str
    asked: str | None
    """The `--to` that was given."""
    cut: dict[str, int]
    """For each run that goes back, the first step to take back."""
    causes: dict[str, str]
    """For each but the target, the undone work that it took."""
    turns: tuple[Turn, ...]
