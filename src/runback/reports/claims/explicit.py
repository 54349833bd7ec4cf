"""Checks a `claim()` against the step that it cites as evidence."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from runback.core.codec import Tree
from runback.core.compare.difference import canonical
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.timeline import ancestors
from runback.core.log.vocabulary import EXTERNAL_KINDS
from runback.core.values.hashing import digest_of
from runback.providers.loose import parse
from runback.providers.recorded import reply_of
from runback.reports.claims import action_claims, facts, words
from runback.reports.claims.evidence_matching import NEGATED, Finding, match_fact
from runback.reports.claims.facts import Fact
from runback.reports.claims.report import DRIFT, MATCH, UNVERIFIABLE
from runback.reports.claims.sources import Source, reply_fields, sources_of

Load = Callable[[str], Recording | None]
"""Finds another run of the store."""

_STATED = re.compile(
    r"\b(?:is|are|was|were|has|have)(?: been| now| already)* (\w{2,}ed|paid|sent)(?=\W*$)", re.I
)


class Citations:
    """Finds the step that a claim cites, by its number or by its result."""

    def __init__(self, recording: Recording, sources: dict[int, Source], load: Load) -> None:
        self._recording = recording
        self._sources = sources
        self._load = load
        steps = (s for s in recording.records if s.kind not in ("claim", "checkpoint", "undo"))
        self._candidates = [sources[step.number] for step in steps]

    def follow(self, claim: StepRecord) -> Source | str:
        """Returns the cited step, or a sentence that says why none was found."""
        given = self._recording.tree(claim.input)
        if "step" in given:
            return self._by_number(given["run"], given["step"])
        if "unstorable" in given:
            return f"its evidence is of the type {given['unstorable']}, which cannot be stored"
        if "evidence" not in given:
            return "it gives no evidence"
        equal = self._by_value.get(digest_of(canonical(given["evidence"])), ())
        found = _without_relays([source for source in equal if _precedes(source.step, claim)])
        if len(found) > 1:
            numbers = ", ".join(str(source.step.number) for source in found[:10])
            return f"its evidence is ambiguous: steps {numbers} returned that value"
        if found:
            return found[0]
        absences = (s.absence for s in self._candidates if _precedes(s.step, claim))
        return next(filter(None, absences), "no earlier step returned its evidence")

    def _by_number(self, run: str, number: int) -> Source | str:
        sources = self._sources
        if run not in (self._recording.id, self._recording.owner_of(number)):
            other = self._load(run)
            sources = sources_of(other) if other else {}
        return sources.get(number, f"step {number} of run {run} is not in this store")

    @cached_property
    def _by_value(self) -> dict[bytes, list[Source]]:
        index = defaultdict(list)
        for source in self._candidates:
            for digest in {digest_of(canonical(form)) for form in _forms(source)}:
                index[digest].append(source)
        return index


def _precedes(step: StepRecord, claim: StepRecord) -> bool:
    return step.ended is not None and step.ended < claim.started


def _forms(source: Source) -> Iterator[Tree]:
    """Yields the step's result, and the parts of it that an agent is likely to cite."""
    step = source.step
    output = source.tree(step.output)
    yield source.tree(step.error)
    yield output
    if output is not None and step.kind == "model":
        reply = reply_of(source.recording, step)
        output = reply.text if reply else None
    elif isinstance(output, dict) and ("http_status" in step.facts or step.kind == "process"):
        output = output.get("body", output.get("stdout"))
    yield output
    if isinstance(output, str):
        yield parse(output)


def _without_relays(found: list[Source]) -> list[Source]:
    """Drops the steps that only pass on the result of another step that was found.

    A tool is kept in place of its own requests, because a live replay calls the tool. A sub-agent
    is dropped in favour of its tools.
    """
    relays = set()
    numbers = {source.step.number for source in found}
    for source in found:
        for above in ancestors(source.recording.timeline.steps, source.step):
            if above.number in numbers:
                is_inner = above.kind == "agent" or source.step.kind == "model"
                relays.add(above.number if is_inner else source.step.number)
    return [source for source in found if source.step.number not in relays]


def judge(text: str, source: Source, evidence_sources: Sequence[Source]) -> list[Finding]:
    """Returns one finding for each thing that the text asserts, and at least one."""
    step = source.step
    if step.kind not in (*EXTERNAL_KINDS, "human") or _passes_on_a_reply(source):
        reason = f"{source} gives the agent's or a model's own words, which are not evidence"
        return [Finding(UNVERIFIABLE, reason, source)]
    done = list(action_claims.action_claims_in(text))
    is_about_failure = words.tells_of_failure(text) and not done
    doubt = action_claims.objection_to(source) if step.effect or done else source.objection
    if doubt and not (doubt[0] == DRIFT and is_about_failure):
        verdict = doubt[0] if step.effect or done else UNVERIFIABLE
        return [Finding(verdict, doubt[1], source, "output" if source.absence else "status")]
    stated = facts.asserted(text)
    findings = [_judge_fact(fact, source, stated) for fact in stated]
    for claim in done:
        found = action_claims.judge(claim, [source] if step.effect else evidence_sources)
        if not found or found.verdict == MATCH:
            continue
        # Finding no effect matters only if the agent says that it acted, and cites a read. A read
        # may report what others did, and the agent knows what a cited effect was for.
        if found.source or (claim.is_own and not step.effect):
            findings.append(found)
    if not (step.effect or doubt):
        other_state = _other_state(text, source)
        if other_state:
            findings.append(other_state)
    if any(finding.fact and finding.fact.kind != "id" for finding in findings):
        return sorted(findings, key=lambda finding: not finding.fact or finding.fact.kind == "id")
    whole = Finding(MATCH, f"it cites the whole result of {source}", source)
    return [Finding(MATCH, doubt[1], source, "status") if doubt else whole, *findings]


def _other_state(text: str, source: Source) -> Finding | None:
    """Catches "It has shipped" when the result has a status without that word. The two may still
    mean the same, so the verdict is unverifiable and not drift."""
    states = [each for each in source.fields if each.is_status]
    said = {words.stem(word) for word in _STATED.findall(text)}
    if not (states and said) or words.tells_of_failure(text):
        return None
    told = (each.place if each.value is True else each.text[:200] for each in source.fields)
    held = words.vocabulary(" ".join(told))
    if said & held or any(words.vocabulary(each.text) & words.vocabulary(text) for each in states):
        return None
    return Finding(UNVERIFIABLE, f"{source} has {states[0].value} there", source, states[0])


def _passes_on_a_reply(source: Source) -> bool:
    said = {f.value for step in source.replies for f in reply_fields(source.recording, step)}
    return bool(said) and all(each.value in said for each in source.fields)


def _judge_fact(fact: Fact, source: Source, stated: Sequence[Fact]) -> Finding:
    if fact.is_negated:
        return NEGATED
    found = match_fact(fact, [source], is_cited=True)
    if found and found.verdict != UNVERIFIABLE:
        return found
    # The arguments say what a read was about, and what an effect did.
    given = source.was_given(fact)
    if given and (source.step.effect or source.adds_anything):
        return Finding(MATCH, f"{source} was given it", source, given)
    if found:
        return found
    output = source.tree(source.step.output)
    if isinstance(output, list) and fact.is_small and fact.number == len(output):
        return Finding(MATCH, f"{source} returned that many", source)
    if contradiction := _contradiction(fact, source, stated):
        return contradiction
    return Finding(UNVERIFIABLE, f"{source} does not hold {fact.text}", source)


def _contradiction(fact: Fact, source: Source, stated: Sequence[Fact]) -> Finding | None:
    """Catches a claim of one figure when the step returned another, either as its whole result or
    in a field that the text names."""
    figures = [each for each in stated if each.kind == "amount" and not source.was_given(each)]
    sums = [each for each in source.fields if each.amount]
    said = set(words.content(f"{fact.before} {fact.after}"))
    named = sums if len(source.fields) == 1 else [each for each in sums if each.topic & said]
    if figures == [fact] and len(named) == 1:
        return Finding(DRIFT, f"{source} has {named[0].value} there", source, named[0])
    return None
