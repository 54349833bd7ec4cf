"""What running an agent against a recording can find."""

from __future__ import annotations

import shlex
from typing import Any

import msgspec

from runback.core.compare.difference import Difference
from runback.core.log.rollbacks import Rollback
from runback.core.mismatch import Mismatch


class Gap(msgspec.Struct, frozen=True):
    """Evidence that is missing."""

    step: int | None
    path: str | None
    reason: str
    kind: str = "value"
    """`value`, or what crossed the boundary outside any step: `network`, `process`, `file`,
    `native`. `hook` is a library that could not be hooked, and `tools` an agent's own tools."""
    function: str | None = None
    """For a connection or a process: the user's function around it, as `module:name`."""

    def __str__(self) -> str:
        place = ", ".join(filter(None, (f"step {self.step}" if self.step else None, self.path)))
        return f"{place}: {self.reason}" if place else self.reason


class ContainedWrite(msgspec.Struct, frozen=True):
    """A change that a rerun made to its private copy of a file. The real file is as it was."""

    path: str
    change: str
    """`created`, `written`, `removed`, or `metadata` for its mode, owner or times alone."""

    def __str__(self) -> str:
        return f"{self.path} ({self.change})"


class Wait(msgspec.Struct, frozen=True):
    """A step that cannot go on without a person."""

    step: int
    name: str
    needs: str
    """`settle`, `approve` or `answer`."""
    reason: str
    since: int | None = None

    def __str__(self) -> str:
        return f"step {self.step} ({self.name}) {self.reason}"

    def commands(self, run: str) -> list[str]:
        place = f"{shlex.quote(run)} {self.step}"
        if self.needs == "settle":
            return [f"runback settle {place} --done JSON", f"runback settle {place} --not-done"]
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
    """Where that line goes."""


class RunDiagnostics(msgspec.Struct):
    """Gathered while the agent runs. It is plain data, so it can cross a process boundary."""

    mismatch: Mismatch | None = None
    gaps: list[Gap] = []
    uncaptured: list[Gap] = []
    """What was done outside any step, and not prevented."""
    guard: str = "python"
    """What kept the agent off the network: `kernel`, `kernel-tcp`, `python`, or `none`."""
    file_guard: str = "python"
    """What kept it from changing real files: `kernel`, `python`, or `none`."""
    contained: list[ContainedWrite] = []
    """What the agent changed in its private copy of the files."""
    changed_reads: list[Gap] = []
    """The files and databases that a replay read outside any step, and that have changed since."""
    refusal: str | None = None
    """An error that the agent did not catch, and that sounds as if the kernel had refused it."""
    matched: int = 0
    applied: dict[str, list[int]] = {}
    """For each change of a fork, the steps it took hold of."""
    withheld: list[int] = []
    why_withheld: dict[int, Withholding] = {}
    placeholders: list[int] = []
    """The steps that were served with a placeholder for a secret. 0 is the agent's own input."""
    probed: list[int] = []
    drifts: list[Mismatch] = []
    """In a live replay: the reads that were asked again, and those that answered otherwise."""
    today: dict[int, dict[str, Any]] = {}
    """The whole `output` or `error` of each read that answered otherwise."""
    failure: tuple[str, str] | None = None
    """The message and hint of an error that is not the agent's: the store's, or a change's."""
    stopped: str | None = None
    """Why the run was not allowed to go on."""
    waits: list[Wait] = []
    is_paused: bool = False
    started_from: int | None = None
    """The checkpoint that `restore()` handed over."""
    is_repetition: bool = False
    """Whether a resumed run only failed again on what it was served."""
    rollback: Rollback | None = None
    agent_error: str | None = None
    """The agent's own error that ended it, as the last line of a traceback gives it."""
    lost_line: Difference | None = None
    """The first line that the user's code printed in the recording, and now does not."""
    own_files_seen: list[Gap] = []
    """Files that the recorded run changed and the agent asked about. They may explain that line."""

    @property
    def is_held(self) -> bool:
        """Whether the run is only waiting, with nothing wrong."""
        is_wrong = self.mismatch or self.failure or self.stopped in [*map(str, self.gaps)]
        return bool(self.waits or self.is_paused) and not is_wrong
