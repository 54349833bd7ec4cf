"""Judges a `claim()` against the step that it points at."""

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
from runback.core.values.hashing import digest_of
from runback.providers.loose import parse
from runback.query.conversations import reply_of
from runback.reports.claims import action_claims, facts, words
from runback.reports.claims.evidence_matching import NEGATED, Finding, bind
from runback.reports.claims.facts import Fact
from runback.reports.claims.report import DRIFT, MATCH, UNVERIFIABLE
from runback.reports.claims.sources import OF_THE_WORLD, Source, reply_fields, sources_of

Load = Callable[[str], Recording | None]
"""Finds another run of the store."""

_STATED = re.compile(
    r"\b(?:is|are|was|were|has|have)(?: been| now| already)* (\w{2,}ed|paid|sent)(?=\W*$)", re.I
)


class Pointers:
    """Follows a claim to the step that it gives as its evidence."""

    def __init__(self, recording: Recording, sources: dict[int, Source], load: Load) -> None:
        self._recording, self._sources, self._load = recording, sources, load
        steps = (s for s in recording.records if s.kind not in ("claim", "checkpoint", "undo"))
        self._answering = [sources[step.number] for step in steps]

    def follow(self, claim: StepRecord) -> Source | str:
        """The step, or why there is none."""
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
        absences = (s.absence for s in self._answering if _precedes(s.step, claim))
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
        for source in self._answering:
            for digest in {digest_of(canonical(form)) for form in _forms(source)}:
                index[digest].append(source)
        return index


def _precedes(step: StepRecord, claim: StepRecord) -> bool:
    return step.ended is not None and step.ended < claim.started


def _forms(source: Source) -> Iterator[Tree]:
    """The step's answer, and what an agent makes of one before it reads it."""
    step, output = source.step, source.tree(source.step.output)
    yield source.tree(step.error)
    yield output
    if output is not None and step.kind == "model":
        reply = reply_of(source.recording, step)
        output = reply and reply.text
    elif isinstance(output, dict) and ("http_status" in step.facts or step.kind == "process"):
        output = output.get("body", output.get("stdout"))
    yield output
    if isinstance(output, str):
        yield parse(output)


def _without_relays(found: list[Source]) -> list[Source]:
    """A step that hands on the answer of one inside it is not a second source. A tool stands for
    its requests, since it is what a live replay asks; a sub-agent does not stand for its tools."""
    relays, numbers = set(), {source.step.number for source in found}
    for source in found:
        for above in ancestors(source.recording.timeline.steps, source.step):
            if above.number in numbers:
                is_inner = above.kind == "agent" or source.step.kind == "model"
                relays.add(above.number if is_inner else source.step.number)
    return [source for source in found if source.step.number not in relays]


def judge(text: str, source: Source, witnesses: Sequence[Source]) -> list[Finding]:
    """One finding for each thing that the text asserts, and at least one."""
    step = source.step
    if step.kind not in (*OF_THE_WORLD, "human") or _passes_on_a_reply(source):
        reason = f"{source} gives the agent's or a model's own words, which are not evidence"
        return [Finding(UNVERIFIABLE, reason, source)]
    done = list(action_claims.deeds_in(text))
    is_about_failure = words.tells_of_failure(text) and not done
    doubt = action_claims.doubt_about(source) if step.effect or done else source.objection
    if doubt and not (doubt[0] == DRIFT and is_about_failure):
        verdict = doubt[0] if step.effect or done else UNVERIFIABLE
        return [Finding(verdict, doubt[1], source, "output" if source.absence else "status")]
    stated = facts.asserted(text)
    diagnostics = [_judge_fact(fact, source, stated) for fact in stated]
    for deed in done:
        found = action_claims.judge(deed, [source] if step.effect else witnesses)
        # A read may well report what others have done, and the agent knows what its effect is for.
        is_telling = found and (found.source or (deed.is_own and not step.effect))
        diagnostics += [found] if found and is_telling and found.verdict != MATCH else []
    diagnostics += filter(None, [None if step.effect or doubt else _other_state(text, source)])
    if any(finding.fact and finding.fact.kind != "id" for finding in diagnostics):
        return sorted(
            diagnostics, key=lambda finding: not finding.fact or finding.fact.kind == "id"
        )
    whole = Finding(MATCH, f"bound to the whole answer of {source}", source)
    return [Finding(MATCH, doubt[1], source, "status") if doubt else whole, *diagnostics]


def _other_state(text: str, source: Source) -> Finding | None:
    """For "It has shipped", if the result gives a status and has no such word. The two may still
    mean the same, so this is no drift."""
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
    found = bind(fact, [source], is_pointed=True)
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
    if rival := _only_rival(fact, source, stated):
        return rival
    return Finding(UNVERIFIABLE, f"{source} does not hold {fact.text}", source)


def _only_rival(fact: Fact, source: Source, stated: Sequence[Fact]) -> Finding | None:
    """One figure is stated, and the step returned another: bare, or under a name in the text."""
    figures = [each for each in stated if each.kind == "amount" and not source.was_given(each)]
    sums = [each for each in source.fields if each.amount]
    said = set(words.content(f"{fact.before} {fact.after}"))
    named = sums if len(source.fields) == 1 else [each for each in sums if each.topic & said]
    if figures == [fact] and len(named) == 1:
        return Finding(DRIFT, f"{source} has {named[0].value} there", source, named[0])
    return None
