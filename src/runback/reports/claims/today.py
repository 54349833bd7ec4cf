"""Sets a binding against what a live replay found."""

from __future__ import annotations

from runback.core.codec import Tree
from runback.core.log.diagnostics import RunDiagnostics
from runback.reports.claims import words
from runback.reports.claims.evidence_matching import Finding
from runback.reports.claims.facts import Fact
from runback.reports.claims.fields import Field
from runback.reports.claims.report import DRIFT, MATCH, UNVERIFIABLE
from runback.reports.claims.sources import Source, answer_in


class Today:
    def __init__(self, run: str, diagnostics: RunDiagnostics) -> None:
        self._run, self._findings = run, diagnostics

    def revise(self, finding: Finding) -> Finding:
        source, at, fact = finding.source, finding.at, finding.fact
        if finding.verdict != MATCH or source is None:
            return finding
        if source.step.effect or source.step.kind == "human" or at == "status":
            return finding._replace(reason=f"{finding.reason}; it is not repeated today")
        number = source.step.number
        if source.recording.id != self._run or number not in self._findings.probed:
            return Finding(UNVERIFIABLE, self._why_not(source), source, at)
        if (answer := self._findings.today.get(number)) is not None:
            if _has_failed(source, answer):
                return Finding(UNVERIFIABLE, f"{source} fails today", source, at)
            now = self._now(source)
            if at == "output":
                return _drift(source, next(iter(_changed(source, now)), None), now)
            if fact and isinstance(at, Field) and not any(_stands_for(at, f, fact) for f in now):
                return _drift(source, at, now)
        return finding._replace(reason=f"{finding.reason}, and today's answer agrees")

    def revise_all(self, diagnostics: list[Finding], statement: str) -> list[Finding]:
        """For a `claim()`, whose words also rest on any field that they name or repeat."""
        revised, source = list(map(self.revise, diagnostics)), diagnostics[0].source
        has_changed = source and source.step.number in self._findings.today
        if source and has_changed and all(finding.verdict == MATCH for finding in revised):
            now, said = self._now(source), set(words.content(statement))
            bound = [finding.at for finding in diagnostics]
            for each in _changed(source, now):
                value = [] if each.is_prose else words.content(each.text)
                if each not in bound and said.intersection([*source.label(each), *value]):
                    return [_drift(source, each, now)]
        return revised

    def _now(self, source: Source) -> list[Field]:
        return answer_in(source.step, self._findings.today[source.step.number].get("output"))

    def _why_not(self, source: Source) -> str:
        diagnostics = self._findings
        own = (gap.reason for gap in diagnostics.gaps if gap.step == source.step.number)
        why = next(own, None) or diagnostics.stopped or diagnostics.mismatch
        return f"{source} could not be asked today" + (f": {why}" if why else "")


def _has_failed(source: Source, answer: dict[str, Tree]) -> bool:
    """An outage contradicts nothing."""
    is_response = "http_status" in source.step.facts and "error" not in answer
    return "error" in answer or (is_response and answer["output"]["status"] >= 400)


def _changed(source: Source, now: list[Field]) -> list[Field]:
    values = {(each.path, each.value) for each in now}
    return [each for each in source.fields if (each.path, each.value) not in values]


def _drift(source: Source, then: Field | None, now: list[Field]) -> Finding:
    if then is None:
        return Finding(DRIFT, f"today {source} gives another answer", source)
    value = next((each.value for each in now if each.path == then.path), None)
    told = "no longer has it" if value is None else f"has {value!s:.200} there"
    return Finding(DRIFT, f"today {source} {told}", source, then)


def _stands_for(then: Field, now: Field, fact: Fact) -> bool:
    """A record may move within a list. Another record with the same figure is not it."""
    is_same_place = now.path == then.path or (now.name, now.record) == (then.name, then.record)
    return (is_same_place or fact.kind in ("id", "quotation")) and now.shows(fact)
