"""What the agent gets in place of a call that may not run."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from runback.core.codec import Arguments, encode
from runback.core.errors import Denied, Error, Stop
from runback.core.log.diagnostics import Gap
from runback.core.policy import approvals
from runback.core.policy.rules import ALLOWED, DENIED, PolicyDecision
from runback.core.replay.matcher import StepRequest
from runback.core.replay.modes.base import Action
from runback.core.values.hashing import Value
from runback.runtime.state.task import governing, origin

if TYPE_CHECKING:
    from runback.runtime.pipeline.begin import Crossing
    from runback.runtime.state.call import Call
    from runback.runtime.state.run import Session


def denial(name: str, reason: str) -> Denied:
    return Denied(f"{name} {reason}.")


def rejection(name: str, by: str, reason: str) -> Denied:
    return Denied(f"{by} rejected {name}: {reason or 'no reason was given'}")


def fallback(session: Session, tool: str) -> Callable[..., Any]:
    """It is a step of its own, so that a fork does not perform what it does."""
    from runback.runtime.pipeline.wrappers import is_marked
    from runback.sdk.decorators import effect, step

    try:
        function = session.function(str(session.settings.tool(tool).fallback))
    except Error as error:
        session.fail(error)
    is_effect = session.settings.is_effect(getattr(function, "__name__", ""), True)
    return function if is_marked(function) else effect(function) if is_effect else step(function)


def screen_edited(step: Crossing, edited: Arguments | None) -> None:
    """Another task can edit a step's arguments while it waits for its intent, or for a person.
    What was ruled on is then not what the body would get."""
    session = step.session
    if not edited or step.action is not Action.RUN or not step.is_new or step.record.asked:
        return
    session.note_gap(Gap(step.number, "input", "another task edited it before the step began"))
    with session.lock:
        given = session.admit(edited.rope, edited.unserializable, "input")
        ruling = session.mode.policy.evaluate(replace(step.request, input=given))
    if ruling.decision != ALLOWED:
        reason = f"{ruling.reason}, and another task has edited its arguments since the call"
        step.action = Action.DENY
        step.noted = step.noted | approvals.facts_of(PolicyDecision(DENIED, reason))


def screen_late(describe: Callable[[Session], Call]) -> None:
    """For a tool that is called outside any run. A run cannot record the call or ask anyone about
    it, but the caller may be doing that run's work, and must not be the way round its gate."""
    own = origin()
    if own and own.session.mode.diagnostics.stopped and describe(own.session).effect:
        # A resume will make this call, and would be the second to.
        raise Stop(own.session.mode.diagnostics.stopped)
    for scope in governing():
        session = scope.session
        if session.mode.policy.version is not None:
            call = describe(session)
            needed = session.settings.tool(call.name).scope or call.scope
            given = Value.of(encode(call.input))
            require_allowed(
                session,
                StepRequest(call.kind, call.name, given, call.effect, "", None, scope=needed),
            )


def require_allowed(session: Session, request: StepRequest) -> None:
    if (ruling := session.mode.policy.evaluate(request)).decision != ALLOWED:
        raise Denied(
            f"{request.name} {ruling.reason}, and was called where run {session.id} cannot hold "
            "it: after its end, in another process, or in a thread or task that it did not start.",
            "Call it in the agent's own process, from the agent or from a thread or task that the "
            "agent starts and waits for. If a wrapper starts the agent, record the Python itself, "
            "as in: timeout 20 runback record -- python agent.py",
        )
