"""`score`, with which an agent or its harness scores the run that it is in."""

from __future__ import annotations

from runback.core.errors import Error
from runback.core.replay.modes.rollback import RollbackMode
from runback.core.scores import Score, ScoreValue, checked_name, current, new_score, value_of
from runback.runtime.base.clock import now
from runback.runtime.base.context import unrecorded
from runback.runtime.state.run import RunContext, RunLocal
from runback.runtime.state.task import current_task
from runback.store import scores

_given: RunLocal[dict[tuple[str, int | None], Score]] = RunLocal()
"""The agent's current scores by name and step, including those from before a resume."""


def score(
    name: str, value: ScoreValue, *, reason: str | None = None, step: int | None = None
) -> None:
    """Gives the current run a score. Outside a run, and in a replay, it stores nothing.

    A score is not a step, so adding or changing this call never makes a replay drift.

    Args:
        name: What is measured, such as `"reward"`.
        value: A number, True for a pass, False for a fail, or a label.
        reason: Why the score is given.
        step: The number of the step to score instead of the run, such as `current().step`.

    Raises:
        Error: The name, the value or the step cannot be part of a score.
    """
    name = checked_name(name)
    value = value_of(name, value)
    if step is not None and not (type(step) is int and 0 < step < 1 << 31):
        raise Error(f"{step!r:.60} is not the number of a step.", "Leave out `step=`.")
    task = current_task()
    if task is None or not task.run.recorder.is_writing or isinstance(task.run.mode, RollbackMode):
        return
    run = task.run
    if run.settings.capture_level("agent") != "full":
        reason = None
    with run.control.lock, unrecorded():
        redactor = run.values.redactor
        new = new_score(
            redactor,
            run.id,
            name,
            value,
            source="agent",
            by="agent",
            time=now(),
            step=step,
            reason=reason,
        )
        given = _given_in(run)
        earlier = given.get((new.name, step))
        if earlier and (earlier.value, earlier.reason) == (new.value, new.reason):
            return
        given[new.name, step] = new
    run.recorder.write_beside(scores.add_statements([new]))


def _given_in(run: RunContext) -> dict[tuple[str, int | None], Score]:
    if run not in _given:
        stored = current(scores.history(run.recorder.store, [run.id])) if run.replayer else []
        _given[run] = {(each.name, each.step): each for each in stored if each.source == "agent"}
    return _given[run]
