"""Carries out the `Journal` calls that continue a run, or that record what became of an effect."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from runback.core.codec import Encoded
from runback.core.identity import Decider
from runback.core.replay.inbox import Pending
from runback.core.replay.outcomes import FAILED_AGAIN, uncaught_denial
from runback.experiments.changing import stored
from runback.launch.supervision import Output
from runback.query import threads
from runback.recovery import leftovers, operator_actions
from runback.recovery.resume import resume
from runback.runtime.base.labels import login_name
from runback.runtime.base.specs import ResumeSpec
from runback.runtime.extensions.approvals import deciders
from runback.runtime.extensions.rollback.compensation import NOT_DONE
from runback.store import Store, open_store
from runback.store.reader import load

_NEVER_RESTORED = "The agent did not call runback.restore(), so it ran from the start."
_CALLER_OF_JOURNAL = 3


def resume_run(
    spec: ResumeSpec,
    agent: Callable[..., Any] | None,
    stdout: Output,
    *,
    yes: bool,
    seen: str | None = None,
) -> None:
    """Resumes a run, and warns if that did less than the caller probably expects."""
    diagnostics = resume(spec, agent, stdout, yes=yes, seen=seen)
    if diagnostics.is_repetition:
        denial = uncaught_denial(load(open_store(spec.store), spec.run))
        warnings.warn(denial or FAILED_AGAIN, stacklevel=_CALLER_OF_JOURNAL)
    if spec.from_checkpoint and diagnostics.matched and diagnostics.started_from is None:
        warnings.warn(_NEVER_RESTORED, stacklevel=_CALLER_OF_JOURNAL)


def decider(store: Store, by: str | None) -> Decider:
    """Returns who decides, under their login name unless they gave another."""
    return deciders.decider(store, login_name() if by is None else by)


def settle(
    store: Store, run: str, step: int | str, result: Any, by: Decider, *, replace: bool
) -> int:
    """Settles an effect, and returns its step number."""
    encoded = None if result is NOT_DONE else Encoded(stored(result))
    number = operator_actions.settle(store, run, step, encoded, by, replaces=replace)
    leftovers.finish_if_clean(store, run)
    return number


def close_leftover(store: Store, run: str, step: int | str, by: Decider, *, undone: bool) -> int:
    """Closes an effect that a rollback left, and returns its step number."""
    number = leftovers.close(store, run, step, by, is_undone=undone)
    leftovers.finish_if_clean(store, run)
    return number


def inbox(store: Store) -> list[Pending]:
    requests = (*leftovers.inbox(store), *operator_actions.inbox(store), *threads.inbox(store))
    by_step = {(request.run, request.step): request for request in requests}
    return sorted(by_step.values(), key=lambda request: request.since)
