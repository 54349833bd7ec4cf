"""Revises the verdicts on claims with the results of a live replay."""

from __future__ import annotations

from runback.core.codec import Tree
from runback.core.log.diagnostics import RunDiagnostics
from runback.reports.claims import words
from runback.reports.claims.evidence_matching import Finding
from runback.reports.claims.facts import Fact
from runback.reports.claims.fields import Field
from runback.reports.claims.report import DRIFT, MATCH, UNVERIFIABLE
from runback.reports.claims.sources import Source, result_fields


class LiveResults:
    def __init__(self, run: str, diagnostics: RunDiagnostics) -> None:
        self._run = run
        self._diagnostics = diagnostics

    def revise(self, finding: Finding) -> Finding:
        source = finding.source
        at = finding.at
        fact = finding.fact
        if finding.verdict != MATCH or source is None:
            return finding
        if source.step.effect or source.step.kind == "human" or at == "status":
            return finding._replace(reason=f"{finding.reason}; a live replay does not repeat it")
        number = source.step.number
        if source.recording.id != self._run or number not in self._diagnostics.probed:
            return Finding(UNVERIFIABLE, self._why_not(source), source, at)
        result = self._diagnostics.today.get(number)
        if result is not None:
            if _has_failed(source, result):
                return Finding(UNVERIFIABLE, f"{source} fails when run live", source, at)
            now = self._live_fields(source)
            if at == "output":
                return _drift(source, next(iter(_changed(source, now)), None), now)
            if fact and isinstance(at, Field) and not any(_still_holds(at, f, fact) for f in now):
                return _drift(source, at, now)
        return finding._replace(reason=f"{finding.reason}, and the live result agrees")

    def revise_all(self, findings: list[Finding], statement: str) -> list[Finding]:
        """Revises a `claim()`'s findings. The claim also depends on any field that it mentions."""
        revised = list(map(self.revise, findings))
        source = findings[0].source
        has_changed = source and source.step.number in self._diagnostics.today
        if source and has_changed and all(finding.verdict == MATCH for finding in revised):
            now = self._live_fields(source)
            said = set(words.content(statement))
            bound = [finding.at for finding in findings]
            for each in _changed(source, now):
                value = [] if each.is_prose else words.content(each.text)
                if each not in bound and said.intersection([*source.label(each), *value]):
                    return [_drift(source, each, now)]
        return revised

    def _live_fields(self, source: Source) -> list[Field]:
        return result_fields(source.step, self._diagnostics.today[source.step.number].get("output"))

    def _why_not(self, source: Source) -> str:
        diagnostics = self._diagnostics
        own = (gap.reason for gap in diagnostics.gaps if gap.step == source.step.number)
        why = next(own, None) or diagnostics.stopped or diagnostics.mismatch
        return f"{source} could not be run live" + (f": {why}" if why else "")


def _has_failed(source: Source, result: dict[str, Tree]) -> bool:
    """A read that fails now does not contradict the claim."""
    is_response = "http_status" in source.step.facts and "error" not in result
    return "error" in result or (is_response and result["output"]["status"] >= 400)


def _changed(source: Source, now: list[Field]) -> list[Field]:
    values = {(each.path, each.value) for each in now}
    return [each for each in source.fields if (each.path, each.value) not in values]


def _drift(source: Source, then: Field | None, now: list[Field]) -> Finding:
    if then is None:
        return Finding(DRIFT, f"run live, {source} gives another result", source)
    value = next((each.value for each in now if each.path == then.path), None)
    told = "no longer has it" if value is None else f"has {value!s:.200} there"
    return Finding(DRIFT, f"run live, {source} {told}", source, then)


def _still_holds(then: Field, now: Field, fact: Fact) -> bool:
    """Whether the live field confirms the recorded field. A record may have moved within a list,
    but another record with the same figure does not count."""
    is_same_place = now.path == then.path or (now.name, now.record) == (then.name, then.record)
    return (is_same_place or fact.kind in ("id", "quotation")) and now.shows(fact)
