"""Looks for one fact in the results of the steps.

A fact matches if a step that succeeded returned it, and did not merely echo its own arguments. It
is contradicted only if the text names a field that holds another value. Anything else is
unverifiable.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from runback.core.log.vocabulary import REPLACED_ORIGINS, TRANSPORT_KINDS
from runback.core.replay.sandbox import CONTAINED
from runback.reports.claims import facts, words
from runback.reports.claims.facts import Fact
from runback.reports.claims.fields import UNITS, Field
from runback.reports.claims.report import DRIFT, MATCH, UNVERIFIABLE, Claim
from runback.reports.claims.sources import Source

_QUALIFIERS = words.vocabulary(
    "new old previous original remaining total combined average extra additional other another "
    "estimated expected updated maximum minimum next last first second each per"
)


class Finding(NamedTuple):
    verdict: str
    reason: str
    source: Source | None = None
    at: Field | str = "output"
    fact: Fact | None = None

    def as_claim(self, text: str, kind: str, step: int | None = None) -> Claim:
        evidence = self.source.evidence(self.at) if self.source else None
        return Claim(text, kind, self.verdict, self.reason, evidence, step)


NEGATED = Finding(UNVERIFIABLE, "the text denies it, and a denial is not checked")


def match_fact(fact: Fact, sources: Sequence[Source], *, is_cited: bool = False) -> Finding | None:
    """Returns the verdict on the fact, or None if no step has any bearing on it.

    `is_cited` means that the agent named the source, so even a small number is no coincidence.
    """
    context = set(words.content(f"{fact.before} {fact.after}"))
    seen = [(source, at) for source in sources for at in source.showing(fact)]
    if fact.is_small and not is_cited:
        seen = [(s, at) for s, at in seen if _is_about(fact, s, at)]
    own = [(source, at) for source, at in seen if not source.is_echo(fact, at)]
    usable = [(source, at) for source, at in own if _is_usable(fact, source)]
    contradiction = _contradiction(fact, sources)
    if usable:
        source, at = max(usable, key=lambda pair: _rank(fact, context, *pair))
        is_of_something_else = at.topic and not at.is_prose and not at.topic & context
        if not (contradiction and is_of_something_else):
            return Finding(MATCH, f"{source} holds it", source, at, fact)
    if contradiction:
        return contradiction
    for source, at in reversed(own):
        if objection := source.objection:
            verdict = objection[0] if source.undone_by else UNVERIFIABLE
            return Finding(verdict, objection[1], source, at)
    if seen:
        source, at = seen[-1]
        return Finding(UNVERIFIABLE, f"{source} only repeats what it was told", source, at)
    return None


def _is_usable(fact: Fact, source: Source) -> bool:
    """The result of a failed step supports only a statement about that failure."""
    if source.objection is None:
        return True
    is_real = source.step.origin not in REPLACED_ORIGINS
    if is_real and CONTAINED in source.step.facts and source.step.status == "ok":
        # A contained step performed nothing, but what it computed or read is real.
        return True
    return is_real and words.tells_of_failure(f"{fact.before} {fact.after}")


def _rank(fact: Fact, context: set[str], source: Source, at: Field) -> tuple[int, ...]:
    """Orders the places that hold a fact. The best is the field that the sentence is about, then a
    result that the agent saw directly and not through an enclosing tool, then the latest."""
    step = source.step
    is_part = step.kind in TRANSPORT_KINDS and bool(step.parent)
    topic = 0 if fact.kind == "id" else len(context & {*at.topic, *source.label(at)})
    return topic, not is_part, step.number, not at.is_key


def _is_about(fact: Fact, source: Source, at: Field) -> bool:
    near = {*words.content(fact.before)[-2:], *words.content(fact.after)[:3]}
    if at.is_prose:
        said = {
            word
            for each in facts.asserted(at.text)
            if each.text == fact.text
            for word in _neighbours(each)
        }
        return bool(near & said)
    return len(source.fields) == 1 or not near.isdisjoint(source.label(at))


def _neighbours(fact: Fact) -> list[str]:
    return [*words.content(fact.before)[-1:], *words.content(fact.after)[:1]]


def _contradiction(fact: Fact, sources: Sequence[Source]) -> Finding | None:
    """A figure that appears nowhere in the run may have been computed. So it is contradicted only
    if the words just before it name a field that has one value throughout the run."""
    if fact.kind not in ("amount", "date") or any(source.absence for source in sources):
        return None
    nearby = words.vocabulary(fact.before)
    sources = [s for s in sources if s.objection is None and s.by_label.keys() & nearby]
    lead = _lead(fact.before) if sources else []
    if not lead:
        return None
    named = (
        (source, at)
        for source in reversed(sources)
        for at in source.by_label.get(lead[-1], ())
        if _is_named(lead, source.label(at)) and _is_same_kind(fact, at)
    )
    latest = next(named, None)
    if not latest or any(at.value != latest[1].value for _, at in named):
        return None
    source, at = latest
    subjects = [each for each in facts.asserted(fact.before) if each.kind == "id"]
    is_on_subject = all(source.showing(each) or source.was_given(each) for each in subjects)
    if at.shows(fact) or not is_on_subject or source.is_echo(at.facts[0], at):
        return None
    return Finding(DRIFT, f"{source} has {at.value} there", source, at)


def _lead(before: str) -> list[str]:
    """Returns the words that lead up to a figure, without a phrase such as "for order A-1042"."""
    if earlier := facts.asserted(before):
        head, _, tail = before.rpartition(earlier[-1].text)
        kept = head.split() if earlier[-1].kind == "id" else []
        cut = next((n for n in (1, 2, 3) if kept[-n:][:1] in (["for"], ["of"], ["on"])), 0)
        before = " ".join((*kept[: len(kept) - cut], tail))
    return [word for word in words.content(before) if word not in UNITS]


def _is_named(lead: list[str], label: list[str]) -> bool:
    if not label or lead[-len(label) :] != label:
        return False
    return _QUALIFIERS.isdisjoint(lead[: -len(label)][-2:])


def _is_same_kind(fact: Fact, at: Field) -> bool:
    if fact.kind == "amount":
        return at.amount is not None
    return [each.kind for each in at.facts] == ["date"] and not (at.is_prose or at.is_key)
