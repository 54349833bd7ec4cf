"""Runs and steps in a few words, for a timeline or a report."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

import msgspec

from runback.core.codec import Tree
from runback.core.log.checkpoints import name_of
from runback.core.log.diagnostics import Gap
from runback.core.log.entries import StepRecord
from runback.core.log.ledger import may_have_acted
from runback.core.log.recording import Recording
from runback.core.log.timeline import ancestors
from runback.core.policy.approvals import settlements_of
from runback.core.records import Run, Step
from runback.core.replay.sandbox import CONTAINED
from runback.query import formatting
from runback.query.conversations import reply_of

_MAX_SUMMARISED = 2_000_000
_NAMED = 6
INFERRED = "read from the conversation; the code that carried it out runs again in every rerun"


def some_of(items: Sequence[object]) -> str:
    more = f" and {len(items) - _NAMED:,} more" if len(items) > _NAMED else ""
    return ", ".join(map(str, items[:_NAMED])) + more


def in_words(steps: Sequence[int]) -> str:
    return f"step{'s' * (len(steps) > 1)} {some_of(steps)}"


def gaps_in_words(gaps: Iterable[Gap]) -> list[str]:
    """One line for all the steps that lack the same thing, as they do under a capture level."""
    alike: dict[tuple[bool, str | None, str], list[Gap]] = {}
    for gap in dict.fromkeys(gaps):
        alike.setdefault((bool(gap.step), gap.path, gap.reason), []).append(gap)
    lines = []
    for (_, path, reason), group in alike.items():
        steps = [gap.step for gap in group if gap.step]
        place = ", ".join(filter(None, (in_words(steps) if steps else None, path)))
        lines.append(f"{place}: {reason}" if place else reason)
    return lines


def agent_of(run: Run) -> str:
    """The call or the command that it was."""
    recording = run._recording
    launch, given = recording.launch, recording.opening.input
    arguments = "…" if given and given.size > _MAX_SUMMARISED else recording.glance(given)
    called = launch.function and formatting.call(launch.function, arguments)
    return called or shlex.join(launch.command) or run.name


def models_of(run: Run) -> list[str]:
    return list(dict.fromkeys(filter(None, map(model_of, run.steps))))


def kind_of(step: Step) -> str:
    return "effect" if step.effect and step.kind != "undo" else step.kind


def notes_on(step: Step) -> Iterator[tuple[str, str]]:
    """What sets a step apart from an ordinary one: each with the word that gives its colour."""
    record, is_fork = step._record, step._recording.parent is not None
    usual = "ok", "live", "replayable", "", "imported" * (not is_fork)
    yield from ((n, n) for n in (step.status, step.origin, fidelity_of(step)) if n not in usual)
    if CONTAINED in step.facts:
        yield "contained", "simulated"
    if step.facts.get("inferred"):
        yield "inferred", ""
    if step.retry_of:
        yield f"retry of {step.retry_of}", "retry"
    if step.decision in ("approved", "rejected", "answered", "fallback"):
        yield ruling_of(step), step.decision
    if step.undone_by:
        yield f"undone by {step.undone_by}", "undo"
    elif step.is_lapsed and not is_undoing(step._recording, record):
        if record.is_void:
            yield "done over", ""
        else:
            yield ("not undone", "error") if may_have_acted(record) else ("rolled back", "")


def is_undoing(recording: Recording, step: StepRecord) -> bool:
    """Whether it is an undo, or inside one."""
    return any(each.kind == "undo" for each in (step, *ancestors(recording.timeline.steps, step)))


def receipt_of(step: Step, files: Mapping[str, Any] | None) -> list[tuple[str, str]]:
    """Labelled lines, for those parts that it has."""
    facts, unmeasured = step.facts, step.facts.get("unmeasured", ())
    fidelity = fidelity_of(step), facts.get("fidelity_reason")
    started = f"{step.started.astimezone():%Y-%m-%d %H:%M:%S.%f}"[:-3]
    lines = {
        "kind": f"{step.kind}, {'an effect' if step.effect else 'a read'}",
        "status": step.status,
        "origin": step.origin,
        "inferred": INFERRED if facts.get("inferred") else None,
        "approved in": f"step {facts['approved_in']}" if "approved_in" in facts else None,
        "fidelity": ": ".join(filter(None, fidelity)),
        "started": "not known" if "started" in unmeasured else started,
        "took": time_of(step),
        "model": model_of(step),
        "endpoint": facts.get("endpoint"),
        "usage": formatting.tokens(facts["usage"]) if "usage" in facts else None,
        "version": step.version,
        "identity": step.identity,
        "scope": facts.get("scope"),
        "policy": step.policy,
        "decision": f"{ruling_of(step)}: it {why}" if (why := facts.get("reason")) else None,
        "settled": "; then ".join(settlements_of(step._record)),
        "key": facts.get("key"),
        "checkpoint": name_of(step._record),
        "checkpoint id": facts.get("checkpoint_id"),
        "snapshots": f"{files['before']} → {files['after'] or 'none'}" if files else None,
        "input hash": step.input_hash,
        "output hash": step.output_hash,
    }
    return [(label, value) for label, value in lines.items() if value]


def fidelity_of(step: Step) -> str:
    return str(step.facts.get("fidelity", "")).replace("_", " ")


def model_of(step: Step | StepRecord) -> str | None:
    asked, answered = step.facts.get("model"), step.facts.get("answered_by")
    if asked and answered not in (None, asked):
        return f"{asked} (answered as {answered})"
    return str(asked or answered or "") or None


def ruling_of(step: Step) -> str:
    approval = step.approval
    by = f" by {approval.by}" if approval and approval.by else ""
    return step.decision + by + " with edits" * bool(approval and approval.is_edited)


def time_of(step: Step) -> str:
    if step.ended is None or "unmeasured" in step.facts or "inferred" in step.facts:
        return ""
    return formatting.duration((step.ended - step.started).total_seconds())


def summary_of(step: Step) -> tuple[str, str]:
    recording, record = step._recording, step._record

    def small(part: str) -> Tree:
        ref = getattr(record, part)
        is_large = ref and ref.size > _MAX_SUMMARISED
        return f"({ref.size:,} bytes)" if is_large else recording.glance(ref)

    is_request = "endpoint" in step.facts or step.kind == "http"
    output, error = small("output"), small("error")
    answer = (
        formatting.brief(error or output) if recording.has(record.error or record.output) else ""
    )
    if is_request and not error and isinstance(output, dict) and "status" in output:
        answer = f"{output['status']} {formatting.brief(output.get('body'))}"
    if step.kind == "checkpoint":
        return step.name, ""
    if step.kind == "undo":
        return step.name, formatting.brief(error) if error else ""
    if step.kind == "model" and record.output and record.output.size > _MAX_SUMMARISED:
        return step.name, answer
    if step.kind == "model":
        message = reply_of(recording, record)
        return step.name, formatting.reply(msgspec.to_builtins(message)) if message else answer
    if not recording.has(record.input):
        return step.name, answer
    given = small("input")
    if is_request and isinstance(given, dict) and "url" in given:
        query = f"?{urlencode(given['query'], doseq=True)}" if "query" in given else ""
        return formatting.one_line(f"{given.get('method')} {given['url']}{query}"), answer
    return formatting.call(step.name, given), answer
