"""Checks the policy where the mode's own decision cannot: after an edit, and outside a run."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from runback.core.codec import Arguments, encode
from runback.core.errors import Denied, Stop
from runback.core.log.diagnostics import Gap
from runback.core.log.facts import ALLOWED, DENIED
from runback.core.log.request import StepRequest
from runback.core.policy import approvals
from runback.core.policy.rules import PolicyDecision
from runback.core.replay.decision import Source
from runback.core.values.hashing import Value
from runback.runtime.state.call import Call
from runback.runtime.state.process_runs import originating_task, tasks_under_policy
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState


def recheck_policy(run: RunContext, step: StepState, edited: Arguments | None) -> None:
    """Judges a step again if another task has edited its arguments since the decision.

    That can happen while the step waits for its intent's commit, or for a person.
    """
    decision = step.decision
    if not edited or decision.source is not Source.LIVE or not decision.is_new or step.record.asked:
        return
    gap = Gap(step.number, "input", "another task edited it before the step began")
    run.recorder.note_gap(gap)
    with run.control.lock:
        given = run.values.to_stored(edited.rope, edited.unserializable, "input")
        ruling = run.mode.policy.evaluate(replace(step.request, input=given))
    if ruling.decision != ALLOWED and not step.is_settled:
        reason = f"{ruling.reason}, and another task has edited its arguments since the call"
        step.notes.facts |= approvals.facts_of(PolicyDecision(DENIED, reason))
        step.advance(step.phase, decision=decision._replace(source=Source.DENIED))


def check_policy_outside_run(describe: Callable[[RunContext], Call]) -> None:
    """For a tool that is called outside any run.

    A task, thread or child process can outlive the run that started it. Its tool calls can then be
    neither recorded nor approved, so any call that the run's policy would not allow outright is
    denied.
    """
    own = originating_task()
    if own and own.run.mode.diagnostics.stopped and describe(own.run).effect:
        # A resume will make this call, which must not be its second time.
        raise Stop(own.run.mode.diagnostics.stopped)
    for task in tasks_under_policy():
        run = task.run
        if run.mode.policy.version is None:
            continue
        call = describe(run)
        scope = run.settings.tool(call.name).scope or call.scope
        given = Value.of(encode(call.input))
        request = StepRequest(call.kind, call.name, given, call.effect, "", None, scope=scope)
        require_allowed(run, request)


def require_allowed(run: RunContext, request: StepRequest) -> None:
    ruling = run.mode.policy.evaluate(request)
    if ruling.decision != ALLOWED:
        raise Denied(
            f"{request.name} {ruling.reason}, and was called where run {run.id} cannot hold "
            "it: after its end, in another process, or in a thread or task that it did not start.",
            "Call it in the agent's own process, from the agent or from a thread or task that the "
            "agent starts and waits for. If a wrapper starts the agent, record the Python itself, "
            "as in: timeout 20 runback record -- python agent.py",
        )
