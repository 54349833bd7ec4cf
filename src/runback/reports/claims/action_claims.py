"""Finds statements that something was done, and checks them against the run's effects.

A regular expression finds past-tense clauses such as "I cancelled your order". The verb and its
object are matched with the names of the tools that were called, allowing for synonyms. The statuses
of those calls decide the verdict, and any id or amount in the clause has to fit them too.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from runback.core.log.vocabulary import TRANSPORT_KINDS
from runback.reports.claims import facts, words
from runback.reports.claims.evidence_matching import Finding
from runback.reports.claims.facts import Fact
from runback.reports.claims.fields import Field
from runback.reports.claims.report import DRIFT, MATCH, UNVERIFIABLE
from runback.reports.claims.sources import Source, reads_as_error

_SYNONYMS = (
    "update modify modification change edit set upgrade downgrade adjust amend reschedule patch",
    "book reserve schedule",
    "send email mail notify notification message post forward",
    "delete remove erase drop",
    "create add open file insert",
    "pay charge bill",
    "refund reimburse",
    "write save store",
    "transfer escalate",
    "buy purchase",
    *("cancel", "exchange", "return", "close", "deploy", "publish", "upload", "merge", "restart"),
)
_ACTIONS = {word: words.stems(group)[0] for group in _SYNONYMS for word in words.stems(group)}
ACTION_WORDS = frozenset(_ACTIONS)
"""The stems of the verbs that name a change to something."""
_SUCCESS = words.vocabulary("complete finish do succeed successful")
_GENERAL = _SUCCESS | words.vocabulary("process submit issue initiate request place make run apply")
_NOT_ACTIONS = words.GETTERS | words.vocabulary(
    "review notice need want receive verify confirm identify locate calculate try attempt help "
    "use include mention ask note miss consider retrieve provide base outline fail determine"
)
_BEGINNINGS = words.vocabulary("submit initiate request place start create open file schedule")
_UNDER_WAY = words.vocabulary("pending processing progress queued awaiting waiting requires hold")
_REFUSED = words.vocabulary("declined rejected denied refused expired")
_PAYMENTS = words.vocabulary("pay refund transfer")
_WHOLE = words.vocabulary("full whole entire total sum amount")
_VAGUE = words.vocabulary("task job work everything request operation action step status result")

_ADVERBS = r"(?:(?:\w+ly|just|now|already|also|then|all|both|(?:gone|went) ahead and) )*"
_DONE = r"(?:\w{2,}ed|sent|paid|made|wrote|written|bought|sold|ran|built|set|done)\b"
_ACTION_CLAIM = re.compile(
    rf"\b(?:I|we)(?:['\u2019]ve| have)? {_ADVERBS}(?P<own>{_DONE})"
    rf"|\b(?:ha(?:s|ve) {_ADVERBS}been|was|were|(?:is|are) now) {_ADVERBS}(?P<passive>{_DONE})"
    rf"|\bsuccessfully (?P<after_adverb>{_DONE})|\b(?P<before_adverb>{_DONE}) successfully"
    r"|\b(?P<success>succeeded|went through"
    r"|(?:is|are|was|were) (?:now )?(?:complete|successful|done)"
    r"|(?:completed?|finished|done|success(?:ful)?)(?=\W*$)|completed(?= with| for| and))\b"
    rf"|^\W*(?P<bare>{_DONE})(?=\W*$| (?:the|your|an?|it|order)\b| [$€£#\d])"
    rf"|^\W*(?:[\w#-]+ ){{1,2}}(?!set)(?P<terse>{_DONE})(?=\W*$)",
    re.I,
)
_CLAUSE_END = re.compile(
    r";| \u2014 |,? but |, (?:and|so|while) "
    rf"| and (?=(?:I|we) |(?:the|an?|your) (?:\S+ ){{1,4}}(?:has|have|was|were|will|is) |{_DONE} )"
)
_UNASSERTED = re.compile(
    r"\b(?:if|once|when|whether|until|unless|after|before|will|would|should|could|can|may|might"
    r"|must|to be)\b|['\u2019]ll\b",
    re.I,
)
_HISTORY = re.compile(r"\b(?:ago|within the last|originally)\b|^(?:since|because)\b", re.I)
_PREPOSITION = re.compile(r" (?:to|for|from|in|on|with|by|under) ")


class ActionClaim(NamedTuple):
    """A clause which says that something was done."""

    text: str
    verb: str
    object: str
    """The words that name what the action was done to."""
    is_own: bool
    """Whether the agent says that it did this, and not merely that it was done."""


def action_claims_in(text: str) -> Iterator[ActionClaim]:
    for sentence in facts.sentences(text):
        if "?" in sentence[-3:]:
            continue
        subject = ""
        for clause in _CLAUSE_END.split(sentence):
            clause = clause.replace("**", "").strip(" -*:")
            # In "I cancelled it and refunded you", the second verb has the subject of the first.
            said = subject + clause if re.match(_DONE, clause) else clause
            found = next((f for f in _ACTION_CLAIM.finditer(said) if _is_asserted(f)), None)
            subject = "I " if found and found["own"] else ""
            if found:
                verb = "do" if found["success"] else words.stem(found[found.lastgroup or 0])
                is_active = found["own"] or found["bare"] or found["after_adverb"]
                after = _PREPOSITION.split(said[found.end() :])[0]
                thing = after if is_active else said[: found.start(found.lastgroup or 0)]
                yield ActionClaim(clause, verb, thing, bool(found["own"]))


def _is_asserted(found: re.Match[str]) -> bool:
    lead = found.string[: found.end()]
    is_denied = words.tells_of_failure(lead.rpartition(",")[2])
    if not found["own"] and _HISTORY.search(found.string):
        return False
    return not (is_denied or _UNASSERTED.search(lead) or found.string[found.end() :][:4] == " no ")


def judge(claim: ActionClaim, sources: Sequence[Source]) -> Finding | None:
    """Returns the verdict on the claim, or None if the clause does not describe an action."""
    said = set(words.content(claim.text))
    calls = _calls_for(claim, said, [source for source in sources if _may_act(source)])
    if not calls:
        is_action = claim.verb in _ACTIONS or claim.verb in _GENERAL
        if is_action or (claim.is_own and claim.verb not in _NOT_ACTIONS):
            return Finding(UNVERIFIABLE, "no effect of this run is known to have done that")
        return None
    stated = facts.asserted(claim.text)
    ids = [fact for fact in stated if fact.kind == "id"]
    failed = all(source.objection for source in calls)
    unrelated = next((f for f in ids if not any(_concerns(s, f) for s in calls)), None)
    if unrelated:
        if not failed:
            return Finding(UNVERIFIABLE, f"{calls[-1]} has nothing to do with {unrelated.text}")
    elif ids:
        given = [source for source in calls if any(map(source.was_given, ids))]
        rest = [fact for fact in ids if not any(_concerns(source, fact) for source in given)]
        calls = [s for s in calls if s in given or any(_concerns(s, fact) for fact in rest)]
    outcome = _outcome(calls, said)
    if outcome.verdict == MATCH:
        done = [source for source in calls if not source.objection]
        return _amount_mismatch(claim, stated, done) or _unfinished(claim, said, outcome) or outcome
    return outcome


def _name(source: Source) -> list[str]:
    """Returns the words of the step's name, with a request's URL or a process's command."""
    parts = ("url", "command") if source.step.kind in TRANSPORT_KINDS else ()
    given = [each.text for each in source.arguments if each.path[1:2] and each.path[1] in parts]
    name = words.content(" ".join((source.step.name, *given))[:200])
    return name[1:] if source.step.name.startswith("POST ") else name


def _may_act(source: Source) -> bool:
    """Frameworks' tools all count as effects by default, so the tool's name is considered too."""
    step = source.step
    name = _name(source)
    around = source.recording.step(step.parent)
    is_part = step.kind in TRANSPORT_KINDS and around is not None and around.kind != "agent"
    is_getter = bool(name) and name[0] in words.GETTERS
    return not (is_part or is_getter) and (step.effect or step.kind == "tool")


def _action(source: Source) -> str | None:
    """Returns what the tool does. `cancel_refund` cancels, but `create_refund` refunds."""
    actions = [_ACTIONS[word] for word in _name(source) if word in _ACTIONS]
    if len(actions) > 1 and actions[0] in ("creat", "send"):
        return actions[1]
    return actions[0] if actions else None


def _calls_for(claim: ActionClaim, said: set[str], sources: Sequence[Source]) -> list[Source]:
    """Returns the calls of the tools whose names fit the claim best."""
    things = said - {claim.verb} - _GENERAL - _VAGUE
    objects = things.intersection(words.stems(claim.object))
    actions = {_ACTIONS.get(claim.verb)} - {None}
    if claim.verb in _GENERAL or actions & {"creat", "send"}:
        actions |= {_ACTIONS[word] for word in objects if word in _ACTIONS}
    fits = {}
    for source in sources:
        name = set(_name(source))
        is_named = claim.verb in (_name(source)[:1] if _action(source) else name)
        is_general = claim.verb in _GENERAL and not actions and name & objects
        does_that = _action(source) in actions or is_named or is_general
        if does_that and _is_on_topic(things, name, source):
            fits[source] = len(said & name)
    if fits or claim.verb not in _GENERAL:
        best = max(fits.values(), default=0)
        return [source for source, fit in fits.items() if fit == best]
    # A bare "Done" covers every call. "The backup is done" is not supported by unrelated calls,
    # but it is contradicted if no call succeeded.
    tried = [source for source in sources if source.step.effect] or list(sources)
    is_refuted = claim.verb in _SUCCESS and all(source.objection for source in tried)
    return tried if is_refuted or not things else []


def _is_on_topic(things: set[str], name: set[str], source: Source) -> bool:
    """For example, `cancel_order` does not support "I cancelled your subscription"."""
    objects = name - _ACTIONS.keys() - _GENERAL
    if not objects or not things or things & name:
        return True
    return bool(things & _words_of([*source.arguments, *source.fields]))


def _words_of(fields: Sequence[Field]) -> frozenset[str]:
    return words.vocabulary(" ".join(f"{each.place} {each.text[:200]}" for each in fields))


def _concerns(source: Source, fact: Fact) -> bool:
    return bool(source.showing(fact)) or any(each.shows(fact) for each in source.arguments)


def objection_to(source: Source) -> tuple[str, str] | None:
    if not source.objection and reads_as_error(source.fields):
        return UNVERIFIABLE, f"{source} is recorded as ok, but its result reads as an error"
    return source.objection


def _outcome(calls: Sequence[Source], said: set[str]) -> Finding:
    done = [source for source in calls if not objection_to(source)]
    objections = []
    for source in reversed(calls):
        objection = objection_to(source)
        if objection and not any(_supersedes(other, source) for other in done):
            objections.append(Finding(*objection, source, "status"))
    if not objections:
        best = max(reversed(done), key=lambda source: len(said & _words_of(source.arguments)))
        return Finding(MATCH, f"{best} is recorded as ok", best, "status")
    # One call that may have worked is enough to keep the statement from being refuted.
    unsure = next((each for each in objections if each.verdict != DRIFT), None)
    if done:
        return objections[0]._replace(
            verdict=UNVERIFIABLE, reason=f"{done[-1]} is ok, but {objections[0].reason}"
        )
    return unsure or objections[0]


def _unfinished(claim: ActionClaim, said: set[str], match: Finding) -> Finding | None:
    """Catches "I refunded you" when the call succeeded but returned a status such as "pending".

    A word in the tool's name, as in `modify_pending_order`, describes what the tool acts on, and so
    is not taken as a status.
    """
    source = match.source
    assert source
    incomplete = _REFUSED if claim.verb in _BEGINNINGS else _REFUSED | _UNDER_WAY
    # "Processed" shares its stem with "processing", but does not admit that work is unfinished.
    incomplete -= {*_name(source), *(said - _GENERAL)}
    for each in source.fields:
        is_own = (each.is_status and len(each.path) < 4) or len(each.path) == 1
        if is_own and not each.is_prose and incomplete & words.vocabulary(each.text):
            reason = f"{source} is recorded as ok, but has {each.value} there"
            return Finding(UNVERIFIABLE, reason, source, each)
    return None


def _supersedes(done: Source, failed: Source) -> bool:
    """Whether a successful call repeats a failed call, or is a later try on the same subject."""
    if done.step.name != failed.step.name:
        return False
    is_later = done.step.number > failed.step.number
    return done.step.input == failed.step.input or (is_later and _subject(done) == _subject(failed))


def _subject(source: Source) -> object:
    first = next((each.value for each in source.arguments), source.step.input)
    ids = (f.text for each in source.arguments for f in each.facts if f.kind == "id")
    return next(ids, first)


def _amount_mismatch(
    claim: ActionClaim, stated: Sequence[Fact], done: Sequence[Source]
) -> Finding | None:
    """Catches "I refunded $50" when the calls moved another amount."""
    action = _action(done[-1]) or claim.verb
    money = [fact for fact in stated if fact.currency]
    unshown = [f for f in money if not any(s.showing(f) or s.was_given(f) for s in done)]
    moved = next((fact for fact in unshown if _is_object(fact, action)), None)
    sums = [(source, each) for source in done for each in source.arguments if each.amount]
    if moved and len(sums) == 1:
        source, at = sums[0]
        return Finding(DRIFT, f"{source} was given {at.value}, not {moved.text}", source, at, moved)
    # In "I refunded order A-1 for $50", the sum may be the order's. No step confirms it, though.
    if moved or (action in _PAYMENTS and money and unshown == money):
        text = (moved or money[0]).text
        return Finding(UNVERIFIABLE, f"{done[-1]} is ok, but does not show {text}", done[-1])
    return None


def _is_object(fact: Fact, action: str) -> bool:
    """Whether the amount is the object of the verb, as in "refunded the full $50" and "$50 has been
    refunded", but not in "refunded $5 of $50"."""
    earlier = [each.text for each in facts.asserted(fact.before) if each.currency]
    before = fact.before.rpartition(earlier[-1])[2] if earlier else fact.before
    lead = [word for word in words.content(before) if word not in _WHOLE]
    beside = lead[-1:] if lead or earlier else words.content(fact.after)[:1]
    return [_ACTIONS.get(word, word) for word in beside] == [action]
