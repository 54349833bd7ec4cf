"""What a fork's mode asks about the place where it runs. The runtime gives the answers."""

from __future__ import annotations

from typing import Final

from runback.core.log.entries import StepRecord
from runback.core.log.found_tools import reaches_out

CONTAINED: Final = "contained"
"""As a fact: the step is an effect that ran in a fork's private copy, and so performed nothing."""


class Sandbox:
    """This one contains nothing, so a fork that has no other withholds every new effect."""

    has_workspace = False

    def obstacle_to_tools(self) -> str | None:
        """Why a tool's Python code cannot be contained just now. None if it can."""
        return "cannot be contained here"

    def obstacle_to_commands(self) -> str | None:
        """Why a child process cannot be contained. None if it can."""
        return "no process can be contained here"

    def has_started(self, pid: int) -> bool:
        """Whether this is a process that the fork started, contained."""
        return False

    def catch_up(self) -> None:
        """Brings in what changed in the recorded workspace after the steps served so far."""

    def files_that_differ(self, step: StepRecord, number: int) -> set[str]:
        """The paths that are not as they were when this recorded step began. `number` is the
        fork's own step, from which on its files count as having parted if there are any."""
        return set()

    def files_changed_by(self, step: StepRecord) -> set[str]:
        return set()


def can_be_run_again(step: StepRecord) -> bool:
    """Whether a recorded effect is worth running contained for the sake of the steps inside it: it
    is unlabelled, and had no connection or process that the recording cannot answer for."""
    return "unlabelled" in step.facts and not reaches_out(step)


def may_only_read(step: StepRecord, inside: list[StepRecord]) -> bool:
    """Whether a recorded call of an unlabelled tool was seen to do nothing but compute and read."""
    if step.kind != "tool" or not can_be_run_again(step) or "writes" in step.facts:
        return False
    return not any(below.effect or below.kind == "model" for below in inside)
