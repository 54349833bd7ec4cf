"""The gates and observers that every run has. `sdk/bootstrap.py` adds those of each mode."""

from __future__ import annotations

from runback.core.log.recording import Recording
from runback.core.replay.modes.resume import ResumeMode
from runback.core.replay.outcomes import last_waits
from runback.runtime.extensions import stdout
from runback.runtime.extensions.approvals import prompts
from runback.runtime.extensions.approvals.argument_copies import ArgumentCopier
from runback.runtime.extensions.approvals.gate import ApprovalGate
from runback.runtime.extensions.memory.steps import LostMemoryObserver, MemoryObserver
from runback.runtime.extensions.waiting import PauseGate
from runback.runtime.state import process_runs
from runback.runtime.state.run import RunContext


def add_standard_extensions(
    run: RunContext, *, past: Recording | None = None, may_prompt: bool = True
) -> None:
    """`past` is the run so far. With `may_prompt`, approvals may be asked for on the terminal."""
    run.output.echo = stdout.listen()
    if past:
        prompts.already_notified[run] = last_waits(past)
    run.extensions.add_gate(ApprovalGate(run, may_prompt=may_prompt))
    run.extensions.add_gate(PauseGate(run))
    # The copier comes first, so that every other observer sees the arguments that will be used.
    run.extensions.add_observer(ArgumentCopier(run))
    run.extensions.add_observer(MemoryObserver(run))
    if isinstance(run.mode, ResumeMode):
        run.extensions.add_observer(LostMemoryObserver(run, run.mode))
    process_runs.register(run)
