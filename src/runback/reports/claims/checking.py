"""Checks a run's `claim()`s and its final answer."""

from __future__ import annotations

import re
from collections.abc import Iterator

from runback.core.codec import Tree
from runback.core.log.diagnostics import RunDiagnostics
from runback.core.log.recording import Recording
from runback.core.log.timeline import ancestors
from runback.core.values.hashing import EXPIRED
from runback.providers.recorded import reply_of
from runback.reports.claims import action_claims, explicit, facts
from runback.reports.claims.evidence_matching import NEGATED, Finding, match_fact
from runback.reports.claims.facts import Fact
from runback.reports.claims.fields import fields_of
from runback.reports.claims.live import LiveResults
from runback.reports.claims.report import MATCH, UNVERIFIABLE, Claim, Claims, worst
from runback.reports.claims.sources import Source, evidence_sources, sources_of
from runback.reports.claims.unverified_text import UnverifiedText


def check_claims(recording: Recording, load: explicit.Load, live: RunDiagnostics | None) -> Claims:
    """`live` holds the diagnostics of a live replay of the run, if one was made."""
    checker = _Checker(recording, load, LiveResults(recording.id, live) if live else None)
    stated = [
        checker.explicit_claim(step.number) for step in recording.records if step.kind == "claim"
    ]
    place, answer, absence = _final_answer(recording)
    found = checker.in_answer(answer, [claim.text for claim in stated])
    # A fact that the answer repeats is reported once for each verdict that it gets.
    claims = [*stated, *{(claim.text, claim.verdict): claim for claim in found}.values()]
    if absence:
        claims.append(Claim("(the final answer)", "answer", UNVERIFIABLE, f"it is {absence}"))
    verdict = worst(claim.verdict for claim in claims)
    return Claims(recording.id, verdict, tuple(claims), place, live is not None)


def _final_answer(recording: Recording) -> tuple[str | None, Tree, str | None]:
    """Returns where the final answer is, its readable part, and why any part is missing."""
    ref = recording.closing.outcome if recording.closing else None
    outcome = recording.outcome if recording.has(ref) else {}
    state = recording.availability(ref) if ref else "present"
    absence = None if state == "present" else f"not wholly available ({state})"
    if state == EXPIRED:
        return None, None, f"not available ({state})"
    if outcome.get("value") is not None:
        return "value", outcome["value"], absence
    steps = recording.timeline.steps
    replies = [
        step
        for step in recording.records
        if step.kind == "model" and step.status == "ok" and step.output
        if all(above.kind == "agent" for above in ancestors(steps, step))
    ]
    for step in reversed(replies):
        assert step.output
        state = recording.availability(step.output)
        if not recording.has(step.output):
            return "reply", None, f"not available ({state})"
        reply = reply_of(recording, step)
        if reply and reply.text.strip():
            return "reply", reply.text, None if state == "present" else f"in part {state}"
        # An agent may end on a tool call and print its answer itself.
        if outcome.get("stdout"):
            break
    return "stdout" if outcome.get("stdout") else None, outcome.get("stdout"), absence


class _Checker:
    def __init__(self, recording: Recording, load: explicit.Load, live: LiveResults | None) -> None:
        self._live = live
        self._sources = sources_of(recording)
        self._unverified = UnverifiedText(recording)
        self._citations = explicit.Citations(recording, self._sources, load)
        self._evidence = evidence_sources(recording, self._sources)
        # If tools were recorded as steps, only those records count, because they have a status.
        # Otherwise the results that the agent passed to the model are the only evidence.
        has_tools = any(source.step.kind == "tool" for source in self._evidence)
        self._results: list[Source] = [*self._evidence]
        if not has_tools:
            self._results += self._unverified.relayed()

    def explicit_claim(self, number: int) -> Claim:
        claim = self._sources[number]
        recording = claim.recording
        ref = claim.step.input
        text = recording.tree(ref).get("text") if recording.has(ref) else None
        text = text if isinstance(text, str) else f"(the claim at step {number})"
        source: Source | str = f"it is not wholly available ({recording.availability(ref)})"
        if recording.availability(ref) == "present":
            source = self._citations.follow(claim.step)
        if isinstance(source, str):
            return Claim(text, "claim", UNVERIFIABLE, source, step=number)
        findings = explicit.judge(text, source, self._evidence)
        if self._live:
            findings = self._live.revise_all(findings, text)
        verdict = worst(finding.verdict for finding in findings)
        return next(f for f in findings if f.verdict == verdict).as_claim(text, "claim", number)

    def in_answer(self, answer: Tree, claimed: list[str]) -> Iterator[Claim]:
        for field in fields_of(answer, ()):
            if isinstance(field.value, bool):
                continue
            text = field.value if isinstance(field.value, str) else repr(field.value)
            for statement in sorted(claimed, key=len, reverse=True):
                text = _without(text, statement)
            label = "" if field.is_key else " ".join(map(str, field.path[-1:])).replace("_", " ")
            yield from self._in_text(text, label)

    def _in_text(self, text: str, label: str) -> Iterator[Claim]:
        done = []
        for claim in action_claims.action_claims_in(text):
            if finding := action_claims.judge(claim, self._evidence):
                done.append((claim, finding))
                yield self._revised(finding).as_claim(claim.text, "action")
        for fact in dict.fromkeys(facts.asserted(text, label)):
            if fact.is_negated:
                yield NEGATED.as_claim(fact.text, fact.kind)
                continue
            finding = _in_action(fact, done) or match_fact(fact, self._results)
            if finding is None or finding.verdict == UNVERIFIABLE:
                finding = self._unmatched(fact, finding)
            yield self._revised(finding).as_claim(fact.text, fact.kind)

    def _unmatched(self, fact: Fact, finding: Finding | None) -> Finding:
        said = self._unverified.origin_of(fact)
        if finding:
            return finding._replace(reason=f"{finding.reason}; {said}") if said else finding
        absence = next((source.absence for source in self._results if source.absence), None)
        if absence:
            return Finding(UNVERIFIABLE, f"no result that can be read holds it, and {absence}")
        if fact.is_small:
            return Finding(UNVERIFIABLE, "no result holds it under a name that the answer uses")
        return Finding(UNVERIFIABLE, said or "no result holds it")

    def _revised(self, finding: Finding) -> Finding:
        return self._live.revise(finding) if self._live else finding


def _without(text: str, statement: str) -> str:
    """Removes a `claim()` that the answer repeats, so that it is judged only once."""
    return re.sub(rf"(?<!\w){re.escape(statement.strip())}(?!\w|[.,]\d)", "\n", text)


def _in_action(fact: Fact, done: list[tuple[action_claims.ActionClaim, Finding]]) -> Finding | None:
    """In "I refunded $50", the best evidence is the refund call, including its arguments."""
    for claim, finding in done:
        if finding.fact and finding.fact.text == fact.text:
            return finding
        source = finding.source if finding.verdict == MATCH and fact.text in claim.text else None
        if not (source and source.step.effect):
            continue
        own = match_fact(fact, [source])
        if own and own.verdict == MATCH:
            return own
        if given := source.was_given(fact):
            return Finding(MATCH, f"{source} was carried out with it", source, given)
    return None
