"""Answers small questions about where a run stands."""

from __future__ import annotations

import shlex

from runback.core.codec import Tree
from runback.core.identity import Authenticated
from runback.core.log import leftovers
from runback.core.log.diagnostics import Wait
from runback.core.log.groups import lost_start
from runback.core.log.recording import Recording
from runback.core.log.usage import model_calls
from runback.core.policy import approvals, rules
from runback.core.records import Run, Step
from runback.core.replay import inbox, outcomes
from runback.core.replay.inbox import Pending
from runback.store import Store, groups


def recording_of(run: Run | Step) -> Recording:
    """Returns the run's log, for a caller that passes it on to an experiment or to the proxy.

    The command line and the viewer do not read the log themselves. They ask this package.
    """
    return run._recording


def stored_outcome(run: Run) -> dict[str, Tree]:
    """Returns the outcome as JSON data, whereas `Run.outcome` decodes it."""
    return run._recording.outcome


def is_pruned(run: Run) -> bool:
    return run._recording.pruning is not None


def is_function_call(run: Run) -> bool:
    """Returns true if the run is a call of a function, and false if it is a command."""
    return bool(run._recording.launch.function)


def is_rolling_back(run: Run) -> bool:
    """Returns true if a rollback of the run has begun and has not finished."""
    return run._recording.timeline.is_rolling_back


def resume_count(run: Run) -> int:
    return len(run._recording.timeline.resumes)


def last_resumed_by(run: Run) -> Authenticated | None:
    resumes = run._recording.timeline.resumes
    return resumes[-1].authenticated if resumes else None


def head_hash(run: Run) -> bytes:
    """Returns the hash of the run's latest entry, which changes whenever the run does."""
    return run._recording.link


def waits_of(run: Run) -> list[Wait]:
    """Returns the steps that wait for a person's decision."""
    return outcomes.waits_of(run._recording)


def unsettled_effects(run: Run) -> list[Wait]:
    """Returns the interrupted effects at which a resume would stop until a person settles them."""
    return [wait for wait in inbox.waiting_in(run._recording, run.status) if wait.needs == "settle"]


def pending_requests(run: Run) -> list[Pending]:
    """Returns the inbox's entry for each step of the run that waits for a person."""
    recording = run._recording
    return [inbox.pending(recording, wait) for wait in inbox.waiting_in(recording, run.status)]


def is_decided(run: Run) -> bool:
    """Returns true if a waiting run needs no more decisions, and can be resumed here."""
    return not run._recording.is_foreign and run.kept == "content" and not waits_of(run)


def settlements_of(step: Step) -> list[str]:
    """Returns each settlement of an effect in words, oldest first."""
    return approvals.settlements_of(step._record)


def require_code(run: Run, action: str) -> None:
    """Raises an `Error` that says the run cannot be `action`, if it has no agent to run."""
    outcomes.require_code(run._recording, action)


def leftovers_of(run: Run) -> list[Wait]:
    """Returns the effects that a rollback or an attempt could not undo."""
    return leftovers.leftovers(run._recording)


def unmatched_rules(run: Run) -> list[str]:
    """Returns a warning for each policy rule that matched none of the agent's tools."""
    recording = run._recording
    names = dict.fromkeys(recording.noted(rules.UNMATCHED))
    return [rules.unmatched_rule(name, is_proxied=recording.launch.is_proxied) for name in names]


def last_model_call(run: Run) -> Step | None:
    calls = model_calls(run._recording.records)
    return run.step(calls[-1].number) if calls else None


def is_current(step: Step) -> bool:
    """Returns true unless the step is part of a rollback, was rolled back, or was run again."""
    return any(record.number == step.number for record in step._recording.records)


def uncaught_denial(run: Run) -> str | None:
    """Returns what to do about a run that failed because the agent did not catch `Denied`."""
    return outcomes.uncaught_denial(run._recording) if next_commands(run) else None


def next_commands(run: Run) -> list[str]:
    """Returns the commands that would continue the run, without regard to its group."""
    return outcomes.next_commands(run._recording, run.status)


def next_commands_in_group(run: Run, store: Store) -> list[str]:
    """Returns the commands that would continue the run, given the state of its group, if any."""
    group = groups.group_of(store, run.id)
    if group and not groups.coordinator_of(store, group):
        if group.decision:
            return [f"runback rollback {shlex.quote(run.id)}"]
        if lost_start(run.id, groups.links_of(store, run.id)):
            return []
    return next_commands(run)
