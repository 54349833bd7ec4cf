"""A process whose start was replayed, when the agent needs more of it than was recorded.

That happens in a resume, after the agent was killed while the process ran. Nobody knows then how
much of its work the process did, so the resume waits for a person. If they settle the step as done,
the process counts as having ended, with what they gave as its output. If they settle it as not
done, the process is started again, and the agent's earlier operations on it are repeated.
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
"""The fact that the step waited for a person because its process was gone."""
SIGNALS = ("send_signal", "terminate", "kill")
WRITES = ("write", "writelines")

restarted: dict[int, int] = {}
"""For each process that was started again: the id that the agent knows, and its new id."""


class Operation(NamedTuple):
    """A call of a method of a process, or of one of its pipes."""

    pipe: str | None
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class LostProcess:
    def __init__(self, program: str, *, is_text: bool, is_repeatable: bool) -> None:
        self.past_operations: list[Operation] = []
        """The agent's operations on the process's pipes so far."""
        self._program = program
        self._is_repeatable = is_repeatable
        self._empty: str | bytes = "" if is_text else b""
        self._unread: IOBase | None = None

    def end(self, unread: Any) -> None:
        """Counts the process as ended. `unread` is its output that the agent may still read."""
        text = unread or self._empty
        self._unread = StringIO(text) if isinstance(text, str) else BytesIO(text)

    def knows_result(self, operation: Operation, returncode: int | None) -> bool:
        if self._unread is not None:
            return True
        return returncode is not None and operation.method in ("wait", "poll", *SIGNALS)

    def result_of(self, operation: Operation, returncode: int | None, pipes: list[str]) -> Any:
        """Returns the result of an operation on a process that has ended."""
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
        if operation.method == "readlines":
            return unread.readlines()
        if operation.method in ("readline", "readuntil"):
            return unread.readline()
        return unread.read(*operation.args)

    async def require_restart_permission(
        self, run: RunContext, step: StepState, io: Concurrency
    ) -> None:
        """Returns only if the process may be started again. Otherwise it stops the run."""
        if not run.mode.is_live or step.request.is_part or self._has_unknown_input(run):
            reason = f"{self._program} was not started, as its start came from the recording"
            run.control.refuse(Gap(None, None, reason, "process"))
        if self._is_repeatable:
            return
        facts = step.recorded.facts if step.recorded else {}
        has_had_input = any(operation.method in WRITES for operation in self.past_operations)
        # A person who said that one write did not happen has not agreed to repeat the others.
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

    def _has_unknown_input(self, run: RunContext) -> bool:
        """Whether a tool wrote to the process. A replayed tool's writes cannot be repeated."""
        recorded = run.replayer.recording.records if run.replayer else ()
        writes = [step for step in recorded if step.name.startswith(f"{self._program}.stdin.")]
        return any(step.effect and "key" not in step.facts for step in writes)
