"""Begins a call of a function that has `@step` or `@effect`, inside a run or outside one."""

from __future__ import annotations

import os
from typing import Any

from runback.runtime.base.context import GRANT_VARIABLE
from runback.runtime.pipeline.begin import begin_step
from runback.runtime.pipeline.begun_step import BegunStep
from runback.runtime.pipeline.definitions import Definition
from runback.runtime.pipeline.denials import check_policy_outside_run
from runback.runtime.pipeline.functions import FunctionCall
from runback.runtime.state.process_runs import notice_call_outside_runs
from runback.runtime.state.task import current_task


def begin_call(
    definition: Definition, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> BegunStep | None:
    """Begins a step, or returns None if the function is to be called as it is."""
    if task := current_task():
        return BegunStep(task.run, begin_step(task, FunctionCall(definition, args, kwargs)))
    if GRANT_VARIABLE in os.environ:
        # This process was started by a run whose policy applies here too.
        from runback.sdk import child_policy

        child_policy.adopt_from_environment()
    check_policy_outside_run(lambda _: FunctionCall(definition, args, kwargs))
    if definition.effect:
        notice_call_outside_runs(f"the effect {definition.name}")
    return None
