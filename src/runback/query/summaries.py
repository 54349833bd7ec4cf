"""Describes runs and steps in a few words, for a timeline or a report."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

import msgspec

from runback.core.codec import Tree
from runback.core.identity import authenticated_in, with_identity
from runback.core.log.checkpoints import name_of
from runback.core.log.diagnostics import Gap
from runback.core.log.entries import StepRecord
from runback.core.log.ledger import may_have_acted
from runback.core.log.recording import Recording
from runback.core.log.threads import ASKS
from runback.core.log.timeline import ancestors
from runback.core.policy.approvals import settlements_of
from runback.core.records import Run, Step
from runback.core.replay.sandbox import CONTAINED
from runback.providers.recorded import reply_of
from runback.query import formatting
from runback.query.excerpts import with_json_parsed
from runback.query.threads import question_of

_MAX_SUMMARISED = 2_000_000
_NAMED = 6
INFERRED = "read from the conversation; the code that carried it out runs again in every rerun"
OPEN_DATABASE = (
    "Opening a SQLite database there does not stop a replay from matching, but a tool that runs "
    "in a fork sees its current rows. To fork from the rows as they were, record with: "
    "runback record --workspace . -- COMMAND"
)
_ORIGINS = {
    "live": "live (the call really ran)",
    "recorded": "recorded (the result was reused from the recording)",
}


def is_open_database(gap: Gap) -> bool:
    return gap.reason.endswith(" was opened as a database outside any step")


def some_of(items: Sequence[object]) -> str:
    more = f" and {len(items) - _NAMED:,} more" if len(items) > _NAMED else ""
    return ", ".join(map(str, items[:_NAMED])) + more


def in_words(steps: Sequence[int]) -> str:
    return f"steps {some_of(steps)}" if len(steps) > 1 else f"step {some_of(steps)}"


def gaps_in_words(gaps: Iterable[Gap]) -> list[str]:
    """Returns one line for each kind of gap, with all the steps that have it."""
    alike: dict[tuple[bool, str | None, str], list[Gap]] = {}
    for gap in dict.fromkeys(gaps):
        alike.setdefault((bool(gap.step), gap.path, gap.reason), []).append(gap)
    lines = []
    for (_, path, reason), group in alike.items():
        steps = [gap.step for gap in group if gap.step]
        places = [in_words(steps)] if steps else []
        if path:
            places.append(path)
        lines.append(f"{', '.join(places)}: {reason}" if places else reason)
    return lines


def agent_of(run: Run) -> str:
    """Returns the function call or the command that started the run."""
    recording = run._recording
    launch = recording.launch
    if not launch.function:
        return shlex.join(launch.command) or run.name
    given = recording.opening.input
    arguments = "…" if given and given.size > _MAX_SUMMARISED else recording.tree_or_none(given)
    return formatting.call(launch.function, arguments)


def models_of(run: Run) -> list[str]:
    models = map(model_of, run.steps)
    return list(dict.fromkeys(model for model in models if model))


def kind_of(step: Step) -> str:
    return "effect" if step.effect and step.kind != "undo" else step.kind


def notes_on(step: Step) -> Iterator[tuple[str, str]]:
    """Yields what is unusual about a step. Each note comes with a word that picks its colour."""
    usual = {"", "ok", "live", "replayable"}
    if step._recording.parent is None:
        usual.add("imported")
    if step.decision == "rejected":
        # The note that names who rejected the step says this already.
        usual.add("denied")
    for word in (step.status, step.origin, fidelity_of(step)):
        if word not in usual:
            yield word, word
    if CONTAINED in step.facts:
        yield "contained", "simulated"
    if step.facts.get("inferred"):
        yield "inferred", ""
    if step.retry_of:
        yield f"retry of {step.retry_of}", "retry"
    if step.decision in ("approved", "rejected", "answered", "fallback"):
        yield decision_of(step), step.decision
    if step.undone_by:
        yield f"undone by {step.undone_by}", "undo"
    elif step.is_lapsed and not is_undoing(step._recording, step._record):
        if step._record.is_void:
            yield "run again", ""
        elif may_have_acted(step._record):
            yield "not undone", "error"
        else:
            yield "rolled back", ""


def is_undoing(recording: Recording, step: StepRecord) -> bool:
    """Returns true if the step is an undo step, or runs inside one."""
    return any(each.kind == "undo" for each in (step, *ancestors(recording.timeline.steps, step)))


def fields_of(step: Step, files: Mapping[str, Any] | None) -> list[tuple[str, str]]:
    """Returns the step's metadata as labelled lines, without those that it does not have."""
    facts = step.facts
    unmeasured = facts.get("unmeasured", ())
    fidelity = [part for part in (fidelity_of(step), facts.get("fidelity_reason")) if part]
    reason = facts.get("reason")
    started = f"{step.started.astimezone():%Y-%m-%d %H:%M:%S.%f}"[:-3]
    lines = {
        "kind": f"{step.kind}, {'an effect' if step.effect else 'a read'}",
        "status": step.status,
        "origin": _ORIGINS.get(step.origin, step.origin),
        "inferred": INFERRED if facts.get("inferred") else None,
        "approved in": f"step {facts['approved_in']}" if "approved_in" in facts else None,
        "fidelity": ": ".join(fidelity),
        "started": "not known" if "started" in unmeasured else started,
        "took": time_of(step),
        "model": model_of(step),
        "endpoint": facts.get("endpoint"),
        "usage": formatting.tokens(facts["usage"]) if "usage" in facts else None,
        "version": step.version,
        "identity": step.identity,
        "scope": facts.get("scope"),
        "policy": step.policy,
        "decision": f"{decision_of(step)}: it {reason}" if reason else None,
        "decided by": _decider_of(step),
        "settled": "; then ".join(settlements_of(step._record)),
        "idempotency key": facts.get("key"),
        "checkpoint": _checkpoint_of(step),
        "checkpoint id": facts.get("checkpoint_id"),
        "snapshots": f"{files['before']} → {files['after'] or 'none'}" if files else None,
        "input hash": step.input_hash,
        "output hash": step.output_hash,
    }
    return [(label, value) for label, value in lines.items() if value]


def _decider_of(step: Step) -> str | None:
    approval = step.approval
    if approval and approval.authenticated:
        return with_identity(approval.by, approval.authenticated)
    if "closer" in step.facts:
        return with_identity(step.facts["closed_by"], authenticated_in(step.facts["closer"]))
    return None


def _checkpoint_of(step: Step) -> str | None:
    name = name_of(step._record)
    if name and step.kind != "checkpoint":
        return f"{name} (automatic: a rollback can return to just before this step)"
    return name


def fidelity_of(step: Step) -> str:
    return str(step.facts.get("fidelity", "")).replace("_", " ")


def model_of(step: Step | StepRecord) -> str | None:
    asked, answered = step.facts.get("model"), step.facts.get("answered_by")
    if asked and answered not in (None, asked):
        return f"{asked} (answered as {answered})"
    return str(asked or answered or "") or None


def decision_of(step: Step) -> str:
    approval = step.approval
    by = f" by {approval.by}" if approval and approval.by else ""
    edits = " with edits" if approval and approval.is_edited else ""
    return step.decision + by + edits


def time_of(step: Step) -> str:
    if step.ended is None or "unmeasured" in step.facts or "inferred" in step.facts:
        return ""
    return formatting.duration((step.ended - step.started).total_seconds())


def summary_of(step: Step, *, parses_json: bool = False) -> tuple[str, str]:
    """Returns the call and its result, each on one short line.

    With `parses_json`, a result that is JSON text is shown as the value that it holds.
    """
    recording = step._recording
    record = step._record

    def small(part: str) -> Tree:
        ref = getattr(record, part)
        is_large = ref and ref.size > _MAX_SUMMARISED
        return f"({ref.size:,} bytes)" if is_large else recording.tree_or_none(ref)

    is_request = "endpoint" in step.facts or step.kind == "http"
    output, error = small("output"), small("error")
    if parses_json:
        output = with_json_parsed(output)
    answer = (
        formatting.brief(error or output) if recording.has(record.error or record.output) else ""
    )
    if is_request and not error and isinstance(output, dict) and "status" in output:
        answer = f"{output['status']} {formatting.brief(output.get('body'))}"
    if step.facts.get("turn") == ASKS:
        return f"{step.name}: {question_of(recording, record)}", ""
    if step.kind == "checkpoint":
        return step.name, ""
    if step.status == "asked":
        answer = "interrupted for a person"
    if step.kind == "human" and "turn" in step.facts:
        return f"{step.name} to {question_of(recording, record)}", answer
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
