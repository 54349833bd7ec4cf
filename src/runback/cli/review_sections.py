"""A review as sections of labelled lines, for the terminal and for Markdown."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from runback.cli.hints import with_flags, with_store
from runback.cli.markdown import Code
from runback.core.codec import TAG, Tree
from runback.core.identity import Authenticated, with_identity
from runback.core.policy.decisions import HumanDecision
from runback.query import formatting
from runback.query.summaries import INFERRED, in_words
from runback.reports import next_steps
from runback.reports.actions import Action, Authority, State
from runback.reports.contents import GONE, PRESENT
from runback.reports.review import Review
from runback.reports.signoffs import Correction, Signoff

_SHOWN = 600
_FILES_SHOWN = 20

Row = tuple[str, Sequence[str]]


class Section(NamedTuple):
    title: str
    status: str
    rows: Sequence[Row]


def sections(review: Review) -> Iterator[Section]:
    """Yields the summary, and then the flags, actions, decisions, notes and sign-offs."""
    yield Section(f"Review of run {review.run}", review.status, list(_summary(review)))
    if review.flags:
        flags = [
            (flag.kind.replace("_", " "), [_placed(flag.steps, flag.explanation)])
            for flag in review.flags
        ]
        yield Section("Flags", "", flags)
    for action in review.actions:
        rows = list(_action_rows(action))
        yield Section(f"Step {action.step}: {action.name}", action.status, rows)
    if review.decisions:
        yield Section("Decisions", "", list(map(_decision, review.decisions)))
    yield from map(_correction, review.notes)
    yield from map(signoff, review.signoffs)


def _summary(review: Review) -> Iterator[Row]:
    """Leaves out the identity, the policy and the sign-off of a run that has none."""
    if advice := next_steps.after_review(review):
        yield "next", [with_store(with_flags(advice))]
    yield "agent", [review.agent]
    yield "started", [_time(review.started)]
    if review.identity:
        yield "identity", [review.identity]
    if review.policy:
        yield "policy", [review.policy]
    if review.outcome:
        yield "outcome", [Code(formatting.outcome(review.outcome))]
    else:
        yield "outcome", ["not on record"]
    yield "actions", [str(len(review.actions) or "none")]
    yield "flags", [str(len(review.flags) or "none")]
    if review.signoffs:
        last = review.signoffs[-1]
        yield "signed off", [f"by {last.owner}, and stale" if last.is_stale else f"by {last.owner}"]
    elif review.expired_remarks:
        expired = formatting.count(review.expired_remarks, "remark")
        yield "signed off", [f"not known: the text of {expired} is gone"]
    yield "not captured", list(map(with_flags, review.gaps))


def _action_rows(action: Action) -> Iterator[Row]:
    requested = action.requested
    availability = action.availability
    yield "requested", [_value(requested.task) if requested.task else "not recorded"]
    if requested.model_step:
        said = f", saying {formatting.brief(requested.said, _SHOWN)}" if requested.said else ""
        yield "called for by", [f"the model at step {requested.model_step}{said}"]
    if action.asked:
        yield "agent asked", [_call(action.name, action.asked)]
    if availability["input"] not in GONE:
        yield "call", [_call(action.name, action.input)]
    result = action.output if action.error is None else action.error
    if availability["output"] not in GONE and (result is not None or action.status == "ok"):
        yield "raised" if action.error else "result", [_value(result)]
    missing = {part: state for part, state in availability.items() if state != PRESENT}
    yield "not kept", [f"{part}: {state.replace('_', ' ')}" for part, state in missing.items()]
    if action.origin != "live":
        yield "origin", [action.origin]
    if action.inferred:
        yield "inferred", [INFERRED]
    yield "approval", list(_approval(action.authority))
    yield "state", _state(action.state)
    yield "files", _files(action)
    yield "to reverse", list(_reversal(action))
    if action.key and action.reversal.means == "by_hand":
        yield "key", [action.key]


def _reversal(action: Action) -> Iterator[str]:
    reversal = action.reversal
    yield reversal.how
    if reversal.command:
        yield Code(with_store(reversal.command))
    if reversal.also:
        yield f"That also undoes {in_words(reversal.also)}."
    if reversal.left:
        yield f"It cannot undo {in_words(reversal.left)}."


def _placed(steps: tuple[int, ...], explanation: str) -> str:
    return f"{in_words(steps)}: {explanation}" if steps else explanation


def _value(tree: Tree) -> Code:
    return Code(formatting.brief(tree, _SHOWN))


def _call(name: str, arguments: Tree) -> Code:
    """Shortens each argument separately, so that a long one does not hide the others."""
    if not isinstance(arguments, dict) or TAG in arguments:
        return Code(f"{name}({_value(arguments)})")
    return Code(f"{name}({', '.join(f'{k}={_value(v)}' for k, v in arguments.items())})")


def _approval(authority: Authority) -> Iterator[str]:
    request = authority.approval
    if authority.reason is None:
        if authority.allowed_by:
            yield f"allowed by {authority.allowed_by}"
        elif authority.policy:
            yield "none on record"
    elif request and request.by and request.decided:
        edits = " with edits" if request.is_edited else ""
        yield f"{authority.decision} by {request.by}{edits} at {_time(request.decided)}"
    else:
        yield authority.decision
    if authority.reason:
        since = f" (asked at {_time(request.requested)})" if request else ""
        yield f"it {authority.reason}{since}"
    terms = {"identity": authority.identity, "scope": authority.scope, "policy": authority.policy}
    if any(terms.values()):
        yield ", ".join(f"{name} {value}" for name, value in terms.items() if value)


def _state(state: State | None) -> list[str]:
    if state is None:
        return ["not saved"]
    before, after = (f"at step {n}" if n else "not saved" for n in (state.before, state.after))
    lines = [f"before {before}, after {after}"]
    if state.changed == ():
        lines[0] += ", unchanged"
    for change in state.changed or ():
        old, new = formatting.both_sides(change.before, change.after)
        lines.append(Code(f"{change.path}: {old} → {new}"))
    return lines


def _files(action: Action) -> list[str]:
    files = action.files
    if files is None:
        return ["not saved"]
    lines = [f"before {files['before']}, after {files['after'] or 'not saved'}"]
    if files["changed"] == []:
        lines[0] += ", unchanged"
    changed = files["changed"] or []
    lines += [Code(f"{each['change']} {each['path']}") for each in changed[:_FILES_SHOWN]]
    if len(changed) > _FILES_SHOWN:
        lines.append(f"and {len(changed) - _FILES_SHOWN:,} more")
    return lines


def _decision(made: HumanDecision) -> Row:
    word = formatting.DECISIONS.get(made.decision, made.decision)
    person = with_identity(made.by, made.authenticated)
    return f"step {made.step}", [f"{made.name}: {word} by {person} at {_time(made.time)}"]


def _identity(authenticated: Authenticated | None) -> Row:
    return "authenticated", [str(authenticated)] if authenticated else []


def _correction(note: Correction) -> Section:
    parts = {"what was wrong": note.wrong, "how it was found": note.found, "to change": note.change}
    rows = [
        ("written", [_time(note.time)]),
        _identity(note.authenticated),
        *((k, _lines(v)) for k, v in parts.items()),
    ]
    return Section(f"Correction by {note.by}", "", rows)


def signoff(signed: Signoff) -> Section:
    rows = [
        ("signed", [_time(signed.time)]),
        _identity(signed.authenticated),
        ("accepted version", _lines(signed.version)),
        ("fallback", _lines(signed.fallback)),
        *(
            (each.aspect.replace("_", " "), [f"in run {each.run}, {each.explanation}"])
            for each in signed.differs
        ),
        ("not compared in full", [", ".join(signed.unchecked)] if signed.unchecked else []),
    ]
    return Section(f"Sign-off by {signed.owner}", "stale" if signed.is_stale else "current", rows)


def _lines(typed: str) -> list[str]:
    return [line for line in typed.splitlines() if line.strip()]


def _time(moment: dt.datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z}"
