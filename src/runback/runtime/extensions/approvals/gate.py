"""Holds a step until a person approves, rejects or answers it."""

from __future__ import annotations

from runback.core.codec import parse
from runback.core.identity import Decider
from runback.core.outcome import Outcome
from runback.core.policy import approvals
from runback.core.replay.decision import Decision, Source, WaitFor
from runback.runtime.base.concurrency import Concurrency
from runback.runtime.base.labels import login_name
from runback.runtime.extensions.approvals import deciders, prompts
from runback.runtime.extensions.waiting import stop_and_wait
from runback.runtime.state.extension_points import Gate
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState


class ApprovalGate(Gate):
    """Asks on the terminal if there is one. Otherwise the run stops, and waits in the inbox."""

    reason = WaitFor.APPROVAL

    def __init__(self, run: RunContext, *, may_prompt: bool) -> None:
        self._run = run
        self._may_prompt = may_prompt and run.settings.authority.prompt

    async def resolve(self, step: StepState, io: Concurrency) -> Decision:
        run, wait = self._run, approvals.wait_for(step.record)
        if self._may_prompt and prompts.has_terminal():
            arguments = parse(bytes(step.request.input.rope))
            reply = await prompts.prompt(run, wait, arguments, io)
            if reply:
                person = Decider(login_name(), deciders.authenticated(run.recorder.store))
                with run.control.lock:
                    if not self._has_expired(step, reply):
                        return self._decision_for(step, reply, person)
        await stop_and_wait(run, step, io, wait)

    def _has_expired(self, step: StepState, reply: prompts.TerminalReply) -> bool:
        """A person may approve so late that the request is no longer valid."""
        policy, time = self._run.mode.policy.version, self._run.control.tick()
        return reply.decision == "approved" and bool(approvals.lapse(step.record, policy, time))

    def _decision_for(
        self, step: StepState, reply: prompts.TerminalReply, person: Decider
    ) -> Decision:
        run, name = self._run, step.call.name
        run.control.require_running()
        notes = step.notes
        notes.facts = approvals.decided(notes.facts, reply.decision, person, run.control.tick())
        notes.facts.pop("waits_for", None)
        decision = step.decision._replace(wait=None)
        if reply.decision == "rejected":
            denial = approvals.rejection(name, person.name, reply.text)
            return decision._replace(source=Source.DENIED, known_outcome=Outcome(error=denial))
        run.mode.use_approval(name)
        if reply.decision == "answered":
            return decision._replace(known_outcome=Outcome(reply.text))
        return decision
