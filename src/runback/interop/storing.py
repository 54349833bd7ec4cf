"""Writes a trace as a run, in the form that a recorded one has.

A model step is a chat completion, whatever the source's dialect. Entries need times, so what the
source does not say is filled in to keep the order, and named in the step's fact `unmeasured`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import UNSET
from msgspec.structs import asdict

from runback.core.codec import ArgumentEncoder, encode
from runback.core.log.capture_levels import Capture, at_level, outcome_at_level
from runback.core.log.entries import LAST_TIMESTAMP, Note, RunEnded, RunStarted, StepRecord
from runback.core.log.recording import Launch
from runback.core.settings import Settings
from runback.core.values.hashing import UNCAPTURED, DeltaBases, Ref, Value
from runback.core.values.rope import Rope
from runback.interop.fidelity import fidelity_of
from runback.interop.traces import Chat, Trace, TraceStep
from runback.runtime.base.clock import now
from runback.runtime.base.redacting import redactor_for
from runback.store import Store
from runback.store.importing import RunImport
from runback.store.sql import ListedStatus

_CHAT_PATH = "/v1/chat/completions"
_MAX_LABEL = 200
_MAY_ACT = ("tool", "http", "process")


class _Times(NamedTuple):
    started: int
    elapsed: int | None
    unmeasured: list[str]


def store_trace(
    store: Store, run: str, trace: Trace, tags: Mapping[str, str], settings: Settings
) -> bool:
    """False if the run was there already."""
    return _Scribe(trace, settings).write(store, run, tags)


class _Scribe:
    def __init__(self, trace: Trace, settings: Settings) -> None:
        self._trace, self._settings = trace, settings
        self._encoder, self._strands = ArgumentEncoder(), DeltaBases()
        self._redactor, self._capture = redactor_for(settings), Capture(settings)
        self._kept: list[Value] = []

    def _keep(self, content: Any, place: str, part: str = "") -> Ref:
        """Every value of an imported run is made here. `place` is the step's name, or the part."""
        if content is UNSET:
            return UNCAPTURED
        if type(content) is dict:
            _, _, rope, unserializable, _ = self._encoder.encode(place, content)
        else:
            encoded = encode(content)
            rope, unserializable = Rope([encoded.data]), encoded.unserializable
        rope, state = self._redactor.redact_rope(rope, part)
        self._kept.append(self._strands.add(rope, unserializable, state))
        return self._kept[-1].ref

    def _values(self) -> list[Value]:
        kept, self._kept = self._kept, []
        return kept

    def write(self, store: Store, run: str, tags: Mapping[str, str]) -> bool:
        trace = self._trace
        known = [time for s in trace.steps for time in (s.started, s.ended) if _is_time(time)]
        started = min(filter(None, known), default=now())
        self._look_ahead()
        adoption = RunImport(self._opening(run, started, tags), self._values())
        counted_below = _counted_below(trace.steps)
        for index, times in enumerate(_times(trace.steps, started)):
            record = self._record(index, times, is_counted_below=index in counted_below)
            adoption.add(self._capture.limited(record), self._values())
        raws = [(0, trace.raw), *((n, step.raw) for n, step in enumerate(trace.steps, 1))]
        for number, raw in raws:
            if raw is not UNSET and raw and not self._settings.limits_capture:
                note = Note("source", self._keep([{"step": number or None, "raw": raw}], "source"))
                adoption.add(note, self._values())
        # A run that ends as it starts is one of which no duration is known.
        ended = max(filter(None, known), default=started)
        outcome = {} if trace.output is UNSET else {"value": trace.output}
        outcome = outcome_at_level(outcome, self._settings.capture_level("agent"))
        adoption.add(RunEnded(trace.status, ended, self._keep(outcome, "outcome")), self._values())
        return adoption.commit(store, ListedStatus(trace.status, ended, len(trace.steps)))

    def _look_ahead(self) -> None:
        """The whole run is at hand, so a field's value can go even where it turns up earlier."""
        for step in self._trace.steps if self._settings.redact.paths else ():
            for part, content in (("input", step.input), ("output", step.output)):
                if content is not UNSET:
                    self._redactor.redact_value(encode(content), part)

    def _opening(self, run: str, started: int, tags: Mapping[str, str]) -> RunStarted:
        trace = self._trace
        source = {
            "format": trace.format,
            "id": trace.source_id,
            "has_times": any(_is_time(s.started) or _is_time(s.ended) for s in trace.steps),
            "warnings": trace.warnings,
        }
        unknown = dict.fromkeys(("python", "platform", "commit", "dirty"))
        given = None if trace.input is UNSET else self._keep(trace.input, "input", "input")
        labels = {**{_label(k): _label(v) for k, v in trace.tags.items() if k}, **tags}
        return RunStarted(
            run=run,
            name=_label(self._redactor.redact_text(trace.name)) or trace.format,
            started=started,
            launch=self._keep(asdict(Launch("", imported=trace.format)), "launch"),
            conditions=self._keep({**unknown, "packages": {}, "source": source}, "conditions"),
            input=given and at_level(given, self._settings.capture_level("agent")),
            tags=self._redactor.redact_labels(labels),
        )

    def _record(self, index: int, times: _Times, *, is_counted_below: bool) -> StepRecord:
        step = self._trace.steps[index]
        name = _label(self._redactor.redact_text(step.name)) or step.kind
        given, answer = step.input, step.output
        facts: dict[str, Any] = fidelity_of(step)
        if chat := step.chat:
            name, given, answer = "openai.chat", _request(chat), _response(chat)
            facts |= _model_facts(chat, is_counted_below)
        if step.call_id:
            facts["call_id"] = _label(step.call_id)
        if times.unmeasured:
            facts["unmeasured"] = times.unmeasured
        acts = step.kind in _MAY_ACT if step.effect is None else step.effect
        has_answer = answer is not UNSET or step.status == "ok"
        return StepRecord(
            number=index + 1,
            kind=step.kind,
            name=name,
            status=step.status,
            started=times.started,
            elapsed=times.elapsed,
            input=self._keep(given, name, "input"),
            output=self._keep(answer, f"{name} output", "output") if has_answer else None,
            error=None if step.error is None else self._keep(step.error, "error"),
            effect=self._settings.is_effect(name, acts),
            parent=step.parent + 1 if step.parent is not None and step.parent < index else 0,
            facts=facts,
            origin="imported",
        )


def _label(text: object) -> str:
    """Names and tags are short lines of text."""
    return "".join(each if each.isprintable() else " " for each in str(text)[:_MAX_LABEL]).strip()


def _is_time(time: int | None) -> bool:
    return time is not None and 0 < time < LAST_TIMESTAMP


def _times(steps: list[TraceStep], clock: int) -> list[_Times]:
    found = []
    for step in steps:
        started = step.started if _is_time(step.started) else None
        ended = step.ended if _is_time(step.ended) else None
        unmeasured = ["started"] * (started is None) + ["ended"] * (ended is None)
        started = started or min(clock + 1, ended or clock + 1)
        if step.status == "unknown":
            found.append(_Times(started, None, unmeasured[: "started" in unmeasured]))
        else:
            found.append(_Times(started, max(ended - started, 0) if ended else 1, unmeasured))
        clock = started + (found[-1].elapsed or 0)
    return found


def _counted_below(steps: list[TraceStep]) -> set[int]:
    """The steps around a model call that has counts. Any counts of theirs include those."""
    around: set[int] = set()
    for index, step in reversed(list(enumerate(steps))):
        chat = step.chat
        has_counts = chat is not None and (chat.input_tokens, chat.output_tokens) != (None, None)
        if step.parent is not None and (has_counts or index in around):
            around.add(step.parent)
    return around


def _request(chat: Chat) -> Any:
    if chat.messages is None:
        return UNSET
    parts = {"model": chat.model, "tools": chat.tools or None, "messages": chat.messages}
    settings = {key: value for key, value in chat.settings.items() if key not in parts}
    # The conversation comes last, so that each request starts as the one before did.
    body = {**settings, **{key: value for key, value in parts.items() if value is not None}}
    return {"path": _CHAT_PATH, "body": body}


def _response(chat: Chat) -> Any:
    if chat.reply is None:
        return UNSET
    body: dict[str, Any] = {"choices": [{"index": 0, "message": chat.reply}]}
    if chat.answered_by:
        body["model"] = chat.answered_by
    headers = {"content-type": "application/json"}
    return {"status": 200, "headers": headers, "body": body, "line": "HTTP/1.1 OK"}


def _model_facts(chat: Chat, is_counted_below: bool) -> dict[str, Any]:
    counts = {"input_tokens": chat.input_tokens, "output_tokens": chat.output_tokens}
    usage: dict[str, Any] = {k: n for k, n in counts.items() if n is not None and 0 <= n < 1 << 53}
    if is_counted_below:
        usage = {"absent": "the calls inside it have the counts"}
    elif len(usage) < len(counts):
        usage["absent"] = "the source gives no count"
    return {
        "model": chat.model and _label(chat.model),
        "answered_by": chat.answered_by and _label(chat.answered_by),
        "endpoint": None,
        "usage": usage,
    }
