"""What a fork's mode needs to know about its private copy. The runtime implements it."""

from __future__ import annotations

from typing import Final

from runback.core.log.entries import StepRecord
from runback.core.log.found_tools import reaches_out

CONTAINED: Final = "contained"
"""The fact of an effect that ran in a fork's private copy, and so changed nothing real."""


class Sandbox:
    """The default can contain nothing, so a fork that keeps it withholds every new effect."""

    has_workspace = False

    def obstacle_to_tools(self) -> str | None:
        """Returns why a tool's Python code cannot be contained now, or None if it can."""
        return "cannot be contained here"

    def obstacle_to_commands(self) -> str | None:
        """Returns why a child process cannot be contained, or None if it can."""
        return "no process can be contained here"

    def has_started(self, pid: int) -> bool:
        """Whether this is a process that the fork started, contained."""
        return False

    def catch_up(self) -> None:
        """Applies the recorded workspace's changes up to the last replayed step."""

    def files_that_differ(self, step: StepRecord, number: int) -> set[str]:
        """Returns the paths that are not as they were when this recorded step began.

        If there are any, the fork's files count as different from its own step `number` onwards.
        """
        return set()

    def files_changed_by(self, step: StepRecord) -> set[str]:
        return set()


def can_be_run_again(step: StepRecord) -> bool:
    """Whether a recorded effect can run again, contained, to reach the steps inside it.

    The effect must be unlabelled, and must have made no connection or process outside a step.
    """
    return "unlabelled" in step.facts and not reaches_out(step)


def may_only_read(step: StepRecord, inside: list[StepRecord]) -> bool:
    """Whether a recorded call of an unlabelled tool was seen to do nothing but compute and read."""
    if step.kind != "tool" or not can_be_run_again(step) or "writes" in step.facts:
        return False
    return not any(inner.effect or inner.kind == "model" for inner in inside)
