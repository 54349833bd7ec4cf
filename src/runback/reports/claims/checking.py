"""Checks a run's `claim()`s and its final answer."""

from __future__ import annotations

import re
from collections.abc import Iterator

from runback.core.codec import Tree
from runback.core.log.diagnostics import RunDiagnostics
from runback.core.log.recording import Recording
from runback.core.log.timeline import ancestors
from runback.core.values.hashing import EXPIRED
from runback.query.conversations import reply_of
from runback.reports.claims import action_claims, explicit, facts
from runback.reports.claims.evidence_matching import NEGATED, Finding, bind
from runback.reports.claims.facts import Fact
from runback.reports.claims.fields import fields_of
from runback.reports.claims.report import MATCH, UNVERIFIABLE, Claim, Claims, worst
from runback.reports.claims.sources import Source, sources_of, witnesses
from runback.reports.claims.today import Today
from runback.reports.claims.unverified_text import Hearsay


def check_claims(recording: Recording, load: explicit.Load, live: RunDiagnostics | None) -> Claims:
    """`live` is what a live replay of the run found."""
    checker = _Checker(recording, load, Today(recording.id, live) if live else None)
    made = [checker.made(step.number) for step in recording.records if step.kind == "claim"]
    place, answer, absence = _final_answer(recording)
    found = checker.in_answer(answer, [claim.text for claim in made])
    # Of a fact that the answer repeats, each verdict is reported once.
    claims = [*made, *{(claim.text, claim.verdict): claim for claim in found}.values()]
    if absence:
        claims.append(Claim("(the final answer)", "answer", UNVERIFIABLE, f"it is {absence}"))
    verdict = worst(claim.verdict for claim in claims)
    return Claims(recording.id, verdict, tuple(claims), place, live is not None)


def _final_answer(recording: Recording) -> tuple[str | None, Tree, str | None]:
    """Where it is, what can be read of it, and why that is not all."""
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
        if (reply := reply_of(recording, step)) and reply.text.strip():
            return "reply", reply.text, None if state == "present" else f"in part {state}"
        # An agent may end on a tool call and print its answer itself.
        if outcome.get("stdout"):
            break
    return "stdout" if outcome.get("stdout") else None, outcome.get("stdout"), absence


class _Checker:
    def __init__(self, recording: Recording, load: explicit.Load, today: Today | None) -> None:
        self._today = today
        self._sources, self._hearsay = sources_of(recording), Hearsay(recording)
        self._pointers = explicit.Pointers(recording, self._sources, load)
        self._witnesses = witnesses(recording, self._sources)
        # Where tools are steps, only their receipts count, which also know how each one ended.
        has_tools = any(source.step.kind == "tool" for source in self._witnesses)
        self._results: list[Source] = [*self._witnesses]
        self._results += () if has_tools else self._hearsay.relayed()

    def made(self, number: int) -> Claim:
        claim = self._sources[number]
        recording, ref = claim.recording, claim.step.input
        text = recording.tree(ref).get("text") if recording.has(ref) else None
        text = text if isinstance(text, str) else f"(the claim at step {number})"
        source: Source | str = f"it is not wholly available ({recording.availability(ref)})"
        if recording.availability(ref) == "present":
            source = self._pointers.follow(claim.step)
        if isinstance(source, str):
            return Claim(text, "claim", UNVERIFIABLE, source, step=number)
        diagnostics = explicit.judge(text, source, self._witnesses)
        diagnostics = self._today.revise_all(diagnostics, text) if self._today else diagnostics
        verdict = worst(finding.verdict for finding in diagnostics)
        return next(f for f in diagnostics if f.verdict == verdict).as_claim(text, "claim", number)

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
        for deed in action_claims.deeds_in(text):
            if finding := action_claims.judge(deed, self._witnesses):
                done.append((deed, finding))
                yield self._revised(finding).as_claim(deed.text, "action")
        for fact in dict.fromkeys(facts.asserted(text, label)):
            if fact.is_negated:
                yield NEGATED.as_claim(fact.text, fact.kind)
                continue
            finding = _in_action(fact, done) or bind(fact, self._results)
            if finding is None or finding.verdict == UNVERIFIABLE:
                finding = self._unbound(fact, finding)
            yield self._revised(finding).as_claim(fact.text, fact.kind)

    def _unbound(self, fact: Fact, finding: Finding | None) -> Finding:
        said = self._hearsay.origin_of(fact)
        if finding:
            return finding._replace(reason="; ".join(filter(None, (finding.reason, said))))
        absence = next((source.absence for source in self._results if source.absence), None)
        if absence:
            return Finding(UNVERIFIABLE, f"no result that can be read holds it, and {absence}")
        if fact.is_small:
            return Finding(UNVERIFIABLE, "no result holds it under a name that the answer uses")
        return Finding(UNVERIFIABLE, said or "no result holds it")

    def _revised(self, finding: Finding) -> Finding:
        return self._today.revise(finding) if self._today else finding


def _without(text: str, statement: str) -> str:
    """A `claim()` that the answer repeats is judged once. A part of a word or figure is not it."""
    return re.sub(rf"(?<!\w){re.escape(statement.strip())}(?!\w|[.,]\d)", "\n", text)


def _in_action(fact: Fact, done: list[tuple[action_claims.Deed, Finding]]) -> Finding | None:
    """In "I refunded $50", the best witness is the refund itself, and its arguments count too."""
    for deed, finding in done:
        if finding.fact and finding.fact.text == fact.text:
            return finding
        source = finding.source if finding.verdict == MATCH and fact.text in deed.text else None
        if not (source and source.step.effect):
            continue
        if (own := bind(fact, [source])) and own.verdict == MATCH:
            return own
        if given := source.was_given(fact):
            return Finding(MATCH, f"{source} was carried out with it", source, given)
    return None
