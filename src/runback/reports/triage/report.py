"""The results of a triage."""

from __future__ import annotations

from typing import Any

import msgspec

from runback.core.reports import Reportable

NEWEST = 1000
"""How many runs a triage reads unless it is given a limit."""
UNEXPLAINED = "unexplained"


class Example(msgspec.Struct, frozen=True):
    """A run of a group, and the step to look at. `step` is None if the run has no steps."""

    run: str
    step: int | None
    reason: str


class Group(msgspec.Struct, frozen=True):
    """The runs that show one pattern. A run may be in several groups."""

    title: str
    kind: str
    """The detector that found the pattern, such as `tool_error`, or else `unexplained`."""
    failing: int
    passing: int
    unscored: int
    """The runs that neither crashed nor have a score that passes or fails."""
    runs: tuple[Example, ...]
    """The failing runs and then the unscored ones, with the clearest example first."""
    next: str
    """The command that lists the suspect steps of the first example."""


class Suspect(msgspec.Struct, frozen=True):
    """A step that is worth a look. Nothing has shown it to be a cause."""

    step: int
    reason: str
    what: str
    """The step's call or reply, on one line."""


class Triage(Reportable, frozen=True):
    """What goes wrong in a set of runs or in one run, as `Journal.triage` returns it.

    Attributes:
        run: The id of the run, if one run was triaged.
        groups: For a set of runs, the patterns that were found, most important first. Each has a
            `title`, a `kind`, the counts `failing`, `passing` and `unscored`, the command to run
            `next`, and `runs`, each with `run`, `step` and `reason`.
        suspects: For one run, the steps to look at, likeliest first. Each has `step`, `what` and
            `reason`.
        failing: How many of the runs that were read crashed or have a failing score.
        passing: How many have a passing score and no failing one.
        unscored: How many have neither.
        notes: What was left out, and what the runs were compared with.
        next: What to do next. Each item is a description and a command.
    """

    run: str | None = None
    groups: tuple[Group, ...] = ()
    suspects: tuple[Suspect, ...] = ()
    failing: int = 0
    passing: int = 0
    unscored: int = 0
    notes: tuple[str, ...] = ()
    next: tuple[tuple[str, str], ...] = ()

    def to_json(self) -> dict[str, Any]:
        """Returns the report as `runback triage --json` prints it."""
        if self.run is not None:
            suspects = [{"step": each.step, "reason": each.reason} for each in self.suspects]
            return {"suspects": suspects}
        groups = [
            {
                "title": group.title,
                "failing": group.failing,
                "passing": group.passing,
                "runs": [{"run": each.run, "step": each.step} for each in group.runs],
            }
            for group in self.groups
        ]
        return {"groups": groups}
