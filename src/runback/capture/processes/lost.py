"""A process whose start came from the recording, when the agent needs more of it than was recorded.

That happens in a resume, after the agent was killed while the process ran. Nobody knows then how
much of its work the process did, so the resume waits for a person. If they settle the step as done,
the process counts as having ended, with what they gave as its output. If they settle it as not
done, the process is started again, and is brought to where the agent had got with it.
"""

from __future__ import annotations

from io import BytesIO, IOBase, StringIO
from typing import Any, Final, NamedTuple

from runback.core.log.diagnostics import Gap, Wait
from runback.core.log.ledger import NOT_DONE
from runback.runtime.base.concurrency import Concurrency
from runback.runtime.extensions.waiting import stop_and_wait
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState

WAS_LOST: Final = "process_lost"
"""As a fact: the step waited for a person because its process was gone."""
SIGNALS = ("send_signal", "terminate", "kill")
WRITES = ("write", "writelines")

restarted: dict[int, int] = {}
"""For each process that was started again: the id that the agent knows, and the one that it has."""


class Operation(NamedTuple):
    """A call of a method of a process, or of one of its pipes."""

    pipe: str | None
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class LostProcess:
    def __init__(self, program: str, *, is_text: bool, is_repeatable: bool) -> None:
        self.earlier: list[Operation] = []
        """What the agent has done with its pipes."""
        self._program, self._is_repeatable = program, is_repeatable
        self._empty: str | bytes = "" if is_text else b""
        self._unread: IOBase | None = None

    def end(self, unread: Any) -> None:
        """A person has said that it ended. `unread` is what it printed that the agent may read."""
        text = unread or self._empty
        self._unread = StringIO(text) if isinstance(text, str) else BytesIO(text)

    def can_answer(self, operation: Operation, returncode: int | None) -> bool:
        if self._unread is not None:
            return True
        return returncode is not None and operation.method in ("wait", "poll", *SIGNALS)

    def answer(self, operation: Operation, returncode: int | None, pipes: list[str]) -> Any:
        """What a process that has ended gives."""
        if operation.method in ("wait", "poll"):
            return returncode
        if operation.method in (*SIGNALS, *WRITES):
            return None
        unread: Any = self._unread
        if operation.method == "communicate":
            stdout = unread.read() if "stdout" in pipes else None
            return stdout, self._empty if "stderr" in pipes else None
        if operation.pipe != "stdout":
            return [] if operation.method == "readlines" else self._empty
        if operation.method in ("readline", "readuntil", "readlines"):
            return unread.readlines() if operation.method == "readlines" else unread.readline()
        return unread.read(*operation.args)

    async def require_leave_to_restart(
        self, run: RunContext, step: StepState, io: Concurrency
    ) -> None:
        """Returns only if the process may be started again. Otherwise it stops the run."""
        if not run.mode.is_live or step.request.is_part or self._has_unseen_input(run):
            reason = f"{self._program} was not started, as its start came from the recording"
            run.control.refuse(Gap(None, None, reason, "process"))
        if self._is_repeatable:
            return
        facts = step.recorded.facts if step.recorded else {}
        has_had_input = any(operation.method in WRITES for operation in self.earlier)
        # To say that one write did not take place is not to agree that the others are repeated.
        if facts.get("settled") == NOT_DONE and (WAS_LOST in facts or not has_had_input):
            return
        again = "starts it again"
        if has_had_input:
            again += " and repeats all its input"
        reason = (
            f"needs the process {self._program}, which was lost when the run stopped and may or "
            f"may not have done its work (settling it as not done {again})"
        )
        step.notes.facts[WAS_LOST] = True
        await stop_and_wait(run, step, io, Wait(step.number, step.call.name, "settle", reason))

    def _has_unseen_input(self, run: RunContext) -> bool:
        """What was written to it inside a tool that has since been served is not in `earlier`."""
        turns = run.replayer
        recorded = turns.mode.recording.records if turns else ()
        writes = [each for each in recorded if each.name.startswith(f"{self._program}.stdin.")]
        return any(each.effect and "key" not in each.facts for each in writes)
