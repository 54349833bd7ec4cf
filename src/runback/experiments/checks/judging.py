"""Runs a check of any kind on one run, and estimates what that costs."""

from __future__ import annotations

import threading
from collections.abc import Collection
from functools import partial

from runback.core.errors import Error
from runback.core.settings import CheckSpec
from runback.experiments.checks import expression, model_judge
from runback.experiments.checks.judgement import Judgement, TimeLimit
from runback.experiments.checks.parsing import Check, parse
from runback.experiments.checks.programs import run_program
from runback.experiments.checks.run_data import Described
from runback.experiments.defaults import CHECK_SECONDS
from runback.query.cost import Spending
from runback.query.description import describe_run
from runback.store import Store
from runback.store.reader import find_run


def judge(
    check: Check,
    run: Described,
    seconds: float = CHECK_SECONDS,
    stop: threading.Event | None = None,
    contained: Collection[str] = (),
    *,
    store: Store | None = None,
    is_altered: bool = False,
) -> Judgement:
    """Tells whether a run passes. A check that cannot tell neither passes nor fails it.

    Args:
        check: The check.
        run: The run, as `describe_run` gives it.
        seconds: How long the check may take. A check's own `timeout` replaces the default.
        stop: Abandons the check once it is set.
        contained: The files that the run changed only in its private copy.
        store: The run's store. Without it, cost, tokens and seconds count as not measured, and a
            judge's answer is not kept.
        is_altered: Whether the description was altered, so that no answer about it may be kept.
    """
    parsed = parse(check) if isinstance(check, str) else check
    if not isinstance(parsed, CheckSpec):
        return run_program(parsed, run, TimeLimit(seconds, stop), contained)
    if parsed.timeout and seconds == CHECK_SECONDS:
        seconds = parsed.timeout
    limit = TimeLimit(seconds, stop)
    if parsed.command:
        return run_program(parsed.command, run, limit, contained)
    if parsed.expression:
        return limit.call(partial(expression.evaluate, parsed.expression, run, store))
    keeps_in = None if is_altered else store
    found = limit.call(partial(model_judge.judge, parsed, run, seconds, keeps_in))
    if found == limit.exceeded():
        # The request may be paid for, though its answer did not come in time.
        return found._replace(spent=Spending(1, None, None))
    return found


def estimate(check: Check | None, store: Store, run: str) -> Spending:
    """Estimates what it costs to judge this run, or one fork of it, once."""
    parsed = parse(check) if isinstance(check, str) else check
    if not (isinstance(parsed, CheckSpec) and parsed.judge):
        return Spending()
    try:
        described = describe_run(find_run(store, run), store)
    except Error:
        return Spending()
    return model_judge.estimate(parsed, described)
