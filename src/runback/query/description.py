"""Describes a run as the JSON data of `Journal.describe`. Values are in their stored form."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from runback.core.codec import Tree, parse
from runback.core.log.checkpoints import name_of
from runback.core.log.entries import StepRecord, to_datetime
from runback.core.log.recording import Recording
from runback.core.log.usage import model_calls, usage_of
from runback.core.records import Run, Step
from runback.core.replay.divergence import original_world
from runback.core.scores import Score, is_failed
from runback.core.series.requests import RequestReader
from runback.providers.conversation import Prompt
from runback.providers.recorded import outline_of, provider_of, reply_of
from runback.query import threads
from runback.query.files import WorkspaceFiles
from runback.query.scores import scores_of
from runback.query.status import next_commands_in_group
from runback.query.step_values import AspectReader
from runback.store import Store, groups

FACTS = (
    *("key", "scope", "idempotent", "settled", "ending", "http_status", "checkpoint_id"),
    *("model", "answered_by", "model_error", "endpoint", "usage", "trace_id", "span_id"),
    *("call_id", "fidelity", "fidelity_reason", "unmeasured"),
    *("unlabelled", "contained", "settlements", "request_key", "thread"),
)
"""The public keys of a step's `facts`. The other keys are internal."""


def summarise(run: Run) -> dict[str, Any]:
    return {
        "id": run.id,
        "name": run.name,
        "status": run.status,
        "started": _time(run.started),
        "ended": None if run.ended == run.started else _time(run.ended),
        "tags": dict(run.tags),
        "parent": run.parent,
        "step_count": run.step_count,
        "kept": run.kept,
        "is_pinned": run.is_pinned,
        "home": run.home,
    }


def describe_run(run: Run, store: Store) -> dict[str, Any]:
    """Describes a run for reading only: its requests share the messages that they repeat."""
    return {**describe_head(run, store), "steps": list(describe_steps(run, store))}


def describe_steps(run: Run, store: Store, *, may_share: bool = True) -> Iterator[dict[str, Any]]:
    """Yields the `steps` of a description. Without `may_share`, each has a copy of its messages."""
    files = WorkspaceFiles(run._recording, store)
    requests = RequestReader(run._recording)
    for step in run.steps:
        yield describe_step(step, files, requests if may_share else None)


def describe_head(run: Run, store: Store) -> dict[str, Any]:
    """Returns all of a run's description but its last key, `steps`."""
    recording = run._recording
    files = WorkspaceFiles(recording, store)
    launch = recording.launch
    return {
        **summarise(run),
        "identity": run.identity,
        "imported": launch.imported,
        "command": None if launch.function or launch.imported else list(launch.command),
        "function": launch.function,
        "directory": launch.directory,
        "input": recording.tree_or_none(recording.opening.input),
        "fork": _describe_fork(recording),
        "conditions": conditions_of(run),
        "usage": usage_of(recording.every_step),
        "resumed": [_time(to_datetime(life.started)) for life in recording.timeline.resumes],
        "resumed_by": msgspec.to_builtins(
            [each.authenticated for each in recording.timeline.resumes]
        ),
        "next": next_commands_in_group(run, store),
        **describe_group(run, store),
        "threads": [link._asdict() for link in threads.links_of(run, store)],
        "rollback": run.rollback.to_json() if run.rollback else None,
        "workspace": files.of_run(),
        "checkpoints": msgspec.to_builtins(run.checkpoints),
        "gaps": msgspec.to_builtins(run.gaps),
        "outcome": recording.outcome or None,
        **describe_scores(run, scores_of(store, run.id)),
    }


def describe_scores(run: Run, scores: Sequence[Score]) -> dict[str, Any]:
    """`scores` are the run's current scores."""
    return {"failed": is_failed(run, scores), "scores": msgspec.to_builtins(scores)}


def _describe_fork(recording: Recording) -> dict[str, Any] | None:
    branch = recording.opening.branch
    if branch is None:
        return None
    return {
        "at": branch.at,
        "changed": list(parse(recording.launch.change or "{}").values()),
        "from_original_world": original_world(recording),
    }


def describe_group(run: Run, store: Store) -> dict[str, Any]:
    """A link's step is null if it is the producer's result, or the consumer's input."""
    group = groups.group_of(store, run.id)
    return {
        "group": group.name if group else None,
        "members": groups.members(store, group.name) if group else [],
        "links": [
            link._asdict() | {"given": link.given or None, "taken": link.taken or None}
            for link in groups.links_of(store, run.id)
        ],
    }


def describe_scored_step(step: Step, store: Store) -> dict[str, Any]:
    """Describes a step by itself. In a whole run, the steps' scores are among the run's."""
    scores = [score for score in scores_of(store, step.run) if score.step == step.number]
    described = describe_step(step, WorkspaceFiles(step._recording, store))
    return {**described, "scores": msgspec.to_builtins(scores)}


def describe_step(
    step: Step, files: WorkspaceFiles, requests: RequestReader | None = None
) -> dict[str, Any]:
    recording = step._recording
    record = step._record
    given, prompt = _input_of(recording, record, requests)
    unmeasured = step.facts.get("unmeasured", ())
    described = {
        "run": step.run,
        "number": step.number,
        "parent": step.parent,
        "kind": step.kind,
        "name": step.name,
        "version": step.version,
        "effect": step.effect,
        "status": step.status,
        "origin": step.origin,
        "inferred": bool(step.facts.get("inferred")),
        "retry_of": step.retry_of,
        "undone_by": step.undone_by,
        "undoes": list(record.undoes),
        "epoch": step.epoch,
        "is_lapsed": step.is_lapsed,
        "checkpoint": name_of(record),
        "files": files.of_step(record),
        "started": None if "started" in unmeasured else _time(step.started),
        "ended": None if "ended" in unmeasured else _time(step.ended),
        **{name: step.facts[name] for name in FACTS if name in step.facts},
        "identity": step.identity,
        "policy": step.policy,
        "decision": step.decision,
        "reason": step.facts.get("reason"),
        "approval": msgspec.to_builtins(step.approval),
        "asked": recording.tree_or_none(record.asked),
        "input": given,
        "input_hash": step.input_hash,
        "output": recording.tree_or_none(record.output),
        "output_hash": step.output_hash,
        "error": recording.tree_or_none(record.error),
        "schema": recording.tree_or_none(record.schema),
        "printed": recording.tree_or_none(record.printed),
        "edited": recording.tree_or_none(record.edits),
        "availability": step.availability,
        "gaps": msgspec.to_builtins(step.gaps),
    }
    if step.status == "unknown":
        described["partial_output"] = [parse(part) for part in recording.spooled(step.number)]
    if prompt:
        described["settings"] = prompt.settings
    if step.kind == "model":
        described["reply"] = msgspec.to_builtins(reply_of(recording, record))
    return described


def _input_of(
    recording: Recording, step: StepRecord, requests: RequestReader | None
) -> tuple[Tree, Prompt | None]:
    """Returns a step's input, and if it is a request to a provider, that request's outline."""
    if not recording.has(step.input):
        return None, None
    provider = provider_of(step)
    if provider is None and requests is None:
        return recording.tree(step.input), None
    request = (requests or RequestReader(recording)).read(step.input)
    return request.tree(), outline_of(provider, request) if provider else None


def conditions_of(run: Run) -> dict[str, Any]:
    """Returns the run's environment, and the models, settings and tools of its model calls."""
    recording = run._recording
    seen: dict[str, list[Any]] = {"models": [], "settings": [], "instructions": [], "tools": []}
    requests = AspectReader(recording)
    for step in model_calls(recording.records):
        model = {key: step.facts.get(key) for key in ("model", "answered_by", "endpoint")}
        found: dict[str, Any] = {"models": [model] if step.status == "ok" else []}
        if provider_of(step) and recording.has(step.input):
            aspects = requests.read(step)
            found["settings"] = [aspects.outline["settings"]]
            found["instructions"] = aspects.system_texts
            found["tools"] = aspects.outline["tools"]
        for key, values in found.items():
            seen[key] += [value for value in values if value not in seen[key]]
    return {
        **recording.tree(recording.opening.conditions),
        "sources": recording.sources,
        "policy": recording.tree(recording.opening.policy),
        "hash_seed": recording.launch.hash_seed or "not captured",
        "identity": recording.opening.identity,
        "mcp": [
            item
            for note in recording.timeline.notes
            if note.topic == "mcp"
            for item in recording.tree_or_none(note.items) or ()
        ],
        **seen,
    }


def _time(to_datetime: dt.datetime | None) -> str | None:
    """Formats a time as msgspec does, and so as every other report does."""
    return msgspec.to_builtins(to_datetime) if to_datetime else None
