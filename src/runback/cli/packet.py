"""A review as sections of labelled lines, which the terminal and Markdown both set."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from runback.cli.hints import with_flags, with_store
from runback.cli.markdown import Code
from runback.core.codec import TAG, Tree
from runback.query import formatting
from runback.query.summaries import INFERRED, in_words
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
    """The first is the packet's head."""
    flags = [
        (each.kind.replace("_", " "), [_placed(each.steps, each.explanation)])
        for each in review.flags
    ]
    last = review.signoffs[-1] if review.signoffs else None
    signed = f"by {last.owner}{', and stale' * last.is_stale}" if last else "no"
    if review.expired_remarks and not last:
        signed = (
            f"not known: the text of {formatting.count(review.expired_remarks, 'remark')} is gone"
        )
    head: list[Row] = [
        ("agent", [review.agent]),
        ("started", [_time(review.started)]),
        ("identity", [review.identity or "none given"]),
        ("policy", [review.policy or "none"]),
        (
            "outcome",
            [Code(formatting.outcome(review.outcome)) if review.outcome else "not on record"],
        ),
        ("actions", [str(len(review.actions) or "none")]),
        ("flags", [str(len(flags) or "none")]),
        ("signed off", [signed]),
        ("not captured", list(map(with_flags, review.gaps))),
    ]
    yield Section(f"Review of run {review.run}", review.status, head)
    if flags:
        yield Section("Flags", "", flags)
    yield from map(_action, review.actions)
    yield from map(_correction, review.notes)
    yield from map(signoff, review.signoffs)


def _placed(steps: tuple[int, ...], explanation: str) -> str:
    return f"{in_words(steps)}: {explanation}" if steps else explanation


def _action(action: Action) -> Section:
    requested, reversal, kept = action.requested, action.reversal, action.availability
    said = f", saying {formatting.brief(requested.said, _SHOWN)}" if requested.said else ""
    caller = f"the model at step {requested.model_step}{said}" if requested.model_step else None
    also = [f"That also takes back {in_words(reversal.also)}."] if reversal.also else []
    also += [f"It cannot take back {in_words(reversal.left)}."] if reversal.left else []
    command = [Code(with_store(reversal.command))] if reversal.command else []
    answer = action.output if action.error is None else action.error
    has_answer = kept["output"] not in GONE and (answer is not None or action.status == "ok")
    rows: list[Row] = [
        ("requested", [_value(requested.task)] if requested.task else ["not recorded"]),
        ("called for by", [caller] if caller else []),
        ("agent asked", [_call(action.name, action.asked)] if action.asked else []),
        ("call", [_call(action.name, action.input)] * (kept["input"] not in GONE)),
        ("raised" if action.error else "result", [_value(answer)] * has_answer),
        ("not kept", [f"{k}: {v.replace('_', ' ')}" for k, v in kept.items() if v != PRESENT]),
        ("origin", [action.origin] * (action.origin != "live")),
        ("inferred", [INFERRED] if action.inferred else []),
        ("approval", list(_approval(action.authority))),
        ("state", _state(action.state)),
        ("files", _files(action)),
        ("to reverse", [reversal.how, *command, *also]),
        ("key", [action.key] if action.key and reversal.means == "by_hand" else []),
    ]
    return Section(f"Step {action.step}: {action.name}", action.status, rows)


def _value(tree: Tree) -> Code:
    return Code(formatting.brief(tree, _SHOWN))


def _call(name: str, arguments: Tree) -> Code:
    """Every argument is named, so that a long one hides none of the others."""
    if not isinstance(arguments, dict) or TAG in arguments:
        return Code(f"{name}({_value(arguments)})")
    return Code(f"{name}({', '.join(f'{k}={_value(v)}' for k, v in arguments.items())})")


def _approval(authority: Authority) -> Iterator[str]:
    request = authority.approval
    if authority.reason is None:
        yield f"allowed by {authority.allowed_by}" if authority.allowed_by else "none on record"
    elif request and request.by and request.decided:
        edits = " with edits" * request.is_edited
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
    changes = [
        Code(f"{change.path}: {' → '.join(formatting.both_sides(change.before, change.after))}")
        for change in state.changed or ()
    ]
    return [f"before {before}, after {after}{', unchanged' * (state.changed == ())}", *changes]


def _files(action: Action) -> list[str]:
    if (files := action.files) is None:
        return ["not saved"]
    changed = [Code(f"{each['change']} {each['path']}") for each in files["changed"] or ()]
    more = [f"and {len(changed) - _FILES_SHOWN:,} more"] * (len(changed) > _FILES_SHOWN)
    snapshots = f"before {files['before']}, after {files['after'] or 'not saved'}"
    return [snapshots + ", unchanged" * (files["changed"] == []), *changed[:_FILES_SHOWN], *more]


def _correction(note: Correction) -> Section:
    parts = {"what was wrong": note.wrong, "how it was found": note.found, "to change": note.change}
    rows = [("written", [_time(note.time)]), *((k, _lines(v)) for k, v in parts.items())]
    return Section(f"Correction by {note.by}", "", rows)


def signoff(signed: Signoff) -> Section:
    rows = [
        ("signed", [_time(signed.time)]),
        ("accepted version", _lines(signed.version)),
        ("fallback", _lines(signed.fallback)),
        *((each.aspect, [f"in run {each.run}, {each.explanation}"]) for each in signed.differs),
        ("not compared in full", [", ".join(signed.unchecked)] if signed.unchecked else []),
    ]
    return Section(f"Sign-off by {signed.owner}", "stale" if signed.is_stale else "current", rows)


def _lines(typed: str) -> list[str]:
    return [line for line in typed.splitlines() if line.strip()]


def _time(moment: dt.datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z}"
