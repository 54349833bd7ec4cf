"""What Runback finds out while an agent runs: drift, gaps, and why the run stopped."""

from __future__ import annotations

import enum
import shlex
from typing import Any

import msgspec

from runback.core.compare.difference import Difference
from runback.core.log.rollbacks import Rollback
from runback.core.mismatch import Mismatch


class Gap(msgspec.Struct, frozen=True):
    """Something that was not recorded.

    Attributes:
        step: The step that it concerns, if any.
        path: The field or file that it concerns, if any.
        reason: What is missing, in words.
        kind: `value` for a value that could not be stored. `network`, `process`, `file` or `native`
            for an access outside any step. `hook` for a library that could not be hooked,
            `tools` for tools that the agent ran unrecorded, and `script` for the other commands of
            a script that starts the agent.
        function: For a connection or a process, the user's function that made it, as `module:name`.
    """

    step: int | None
    path: str | None
    reason: str
    kind: str = "value"
    function: str | None = None

    def __str__(self) -> str:
        place = []
        if self.step:
            place.append(f"step {self.step}")
        if self.path:
            place.append(self.path)
        return f"{', '.join(place)}: {self.reason}" if place else self.reason


class ContainedWrite(msgspec.Struct, frozen=True):
    """A change that a rerun made to its private copy of a file. The real file is as it was."""

    path: str
    change: str
    """`created`, `written`, `removed`, or `metadata` for its mode, owner or times alone."""

    def __str__(self) -> str:
        return f"{self.path} ({self.change})"


class Wait(msgspec.Struct, frozen=True):
    """A step that is waiting for a person."""

    step: int
    name: str
    needs: str
    """What the person has to do: `settle`, `approve`, `answer`, `undo` or `reply`."""
    reason: str
    since: int | None = None

    def __str__(self) -> str:
        return f"step {self.step} ({self.name}) {self.reason}"

    def commands(self, run: str) -> list[str]:
        """Returns the commands with which a person can end the wait."""
        place = f"{shlex.quote(run)} {self.step}"
        if self.needs == "settle":
            return [f"runback settle {place} --done JSON", f"runback settle {place} --not-done"]
        if self.needs == "reply":
            # The reply goes to the agent itself, in its next run.
            return []
        if self.needs == "answer":
            return [f"runback answer {place} JSON --by NAME"]
        reject = f"runback reject {place} --by NAME --reason TEXT"
        return [f"runback approve {place} --by NAME", reject]


class Withholding(msgspec.Struct, frozen=True):
    """Why a fork could not contain an effect."""

    cause: str
    setting: str | None = None
    """For an unlabelled tool: the line of settings that marks it as a read."""
    place: str | None = None
    """Where in the settings file that line goes."""


class ConversationUse(msgspec.Struct):
    """How much of an imported conversation an agent used.

    Attributes:
        turns: How many turns the user has in the trace.
        results: How many tool results the trace has.
        turns_supplied: How many of those turns the agent got.
        results_supplied: How many of those results the agent got.
        left_at: The fork's first step that the trace could not answer, or may have answered badly.
        reason: What happened at that step.
    """

    turns: int
    results: int
    turns_supplied: int = 0
    results_supplied: int = 0
    left_at: int | None = None
    reason: str | None = None


class StopReason(enum.StrEnum):
    """Why a mode stopped its run."""

    DRIFT = "drift"
    """The agent did something that differs from its recording."""
    GAP = "gap"
    """The recording lacks something that the run needs."""
    WITHHELD = "withheld"
    """A fork reached a step that it may not run."""
    REQUESTED = "requested"
    """The runtime asked for the stop: for a wait, a pause, a failure or a finished rollback."""


class RunDiagnostics(msgspec.Struct):
    """What is found while the agent runs. It is plain data, so that a child process can send it."""

    mismatch: Mismatch | None = None
    gaps: list[Gap] = []
    uncaptured: list[Gap] = []
    """What was done outside any step, and not prevented."""
    guard: str = "python"
    """What kept the agent off the network: `kernel`, `kernel-tcp`, `python`, or `none`."""
    file_guard: str = "python"
    """What kept the agent from changing real files: `kernel`, `python`, or `none`."""
    contained: list[ContainedWrite] = []
    """What the agent changed in its private copy of the files."""
    changed_reads: list[Gap] = []
    """The files and databases that a replay read outside any step, and that have changed since."""
    refusal: str | None = None
    """An uncaught error whose text suggests that the kernel refused an access."""
    matched: int = 0
    """How many recorded steps the agent has matched."""
    applied: dict[str, list[int]] = {}
    """For each label of a fork's change, the steps that it applied to."""
    withheld: list[int] = []
    why_withheld: dict[int, Withholding] = {}
    placeholders: list[int] = []
    """The steps that were replayed with a placeholder for a secret. 0 is the agent's own input."""
    probed: list[int] = []
    """The reads that a live replay ran live."""
    drifts: list[Mismatch] = []
    """The differences between those reads and the recording."""
    today: dict[int, dict[str, Any]] = {}
    """The whole live `output` or `error` of each read that differs."""
    failure: tuple[str, str] | None = None
    """The message and hint of an error in the store or in a fork's change, not in the agent."""
    stopped: str | None = None
    """Why the run was not allowed to continue, in words."""
    stop_reason: StopReason | None = None
    waits: list[Wait] = []
    is_paused: bool = False
    started_from: int | None = None
    """The checkpoint that `restore()` returned."""
    is_repetition: bool = False
    """Whether a resumed run only failed again, on the same recorded results."""
    rollback: Rollback | None = None
    conversation: ConversationUse | None = None
    agent_error: str | None = None
    """The error that ended the agent, as the last line of a traceback gives it."""
    reached: list[str] = []
    """The functions that the rerun was told to watch, and that it ran."""
    edited_tools: list[str] = []
    """In a watched rerun: the tools that were replayed although their code has changed."""
    lost_line: Difference | None = None
    """The first line that the user's code printed in the recording, and now does not."""
    own_files_seen: list[Gap] = []
    """Files that the recorded run changed and the agent asked about. They may explain that line."""

    @property
    def is_held(self) -> bool:
        """Whether the run is only waiting, with nothing wrong."""
        if self.mismatch or self.failure or self.stop_reason is StopReason.GAP:
            return False
        return bool(self.waits) or self.is_paused
