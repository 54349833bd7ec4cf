"""Writes a trace to a store, in the same form as a recorded run.

A model step is stored as a chat completion, whichever provider served it. Entries need times, so a
time that the source does not give is filled in to keep the order, and is named in the step's fact
`unmeasured`.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import UNSET
from msgspec.structs import asdict, replace

from runback.core.codec import ArgumentEncoder, encode
from runback.core.log import threads
from runback.core.log.capture_levels import Capture, at_level, outcome_at_level
from runback.core.log.entries import LAST_TIMESTAMP, Note, RunEnded, RunStarted, StepRecord
from runback.core.log.facts import Facts
from runback.core.log.recording import Launch
from runback.core.scores import Score
from runback.core.settings import Settings
from runback.core.values.hashing import UNCAPTURED, DeltaBases, Ref, Value
from runback.core.values.nodes import UnserializableField
from runback.core.values.rope import Rope
from runback.interop.fidelity import fidelity_of
from runback.interop.prompt_encoding import PromptEncoder
from runback.interop.traces import Chat, Prefix, Trace, TraceStep
from runback.providers.chat_format import ChatMessage
from runback.query.scores import add_scores
from runback.query.source_scores import SourceScore, as_scores, in_raw
from runback.runtime.base.clock import now
from runback.runtime.base.redacting import redactor_for
from runback.store import Store
from runback.store.database import Statement
from runback.store.importing import RunImport
from runback.store.sql import ListedStatus

_CHAT_PATH = "/v1/chat/completions"
_MAX_LABEL = 200
_EFFECT_KINDS = ("tool", "http", "process")


class _Times(NamedTuple):
    started: int
    elapsed: int | None
    unmeasured: list[str]


def store_trace(
    store: Store, run: str, trace: Trace, tags: Mapping[str, str], settings: Settings
) -> bool:
    """Stores the trace as a run.

    Returns False if the store already has the run, which then only gains the scores that it lacks.
    """
    writer = _RunWriter(trace, settings)
    if row := store.run(run):
        add_scores(store, writer.scores(run, row.started))
        return False
    run_import, status, scores = writer.prepare(run, tags)
    return run_import.commit(store, status, scores)


def trace_statements(
    run: str, trace: Trace, tags: Mapping[str, str], settings: Settings
) -> list[Statement]:
    """Returns the statements that store the trace as a new run."""
    run_import, status, scores = _RunWriter(trace, settings).prepare(run, tags)
    return run_import.statements(status, scores)


class _RunWriter:
    def __init__(self, trace: Trace, settings: Settings) -> None:
        self._trace = trace
        self._settings = settings
        self._encoder = ArgumentEncoder()
        self._prompt_encoder = PromptEncoder()
        self._conversation: list[ChatMessage] = []
        self._delta_bases = DeltaBases()
        self._redactor = redactor_for(settings)
        self._capture = Capture(settings)
        self._new_values: list[Value] = []

    def _add_value(self, content: Any, place: str, part: str = "") -> Ref:
        """Encodes and redacts a value, and keeps it to be written with the next entry.

        Values with the same `place` share an encoding cache. `part` is the root of the paths that
        the settings redact.
        """
        if content is UNSET:
            return UNCAPTURED
        if type(content) is dict:
            arguments = self._encoder.encode(place, content)
            rope, unserializable = arguments.rope, arguments.unserializable
        else:
            encoded = encode(content)
            rope = Rope([encoded.data])
            unserializable = encoded.unserializable
        return self._add_rope(rope, part, unserializable)

    def _add_input(self, step: TraceStep, name: str) -> Ref:
        chat = step.chat
        if chat is None:
            return self._add_value(step.input, name, "input")
        if chat.messages:
            outline = _request(replace(chat, messages=[]))
            if rope := self._prompt_encoder.encode(outline, self._as_prefix(chat.messages)):
                return self._add_rope(rope, "input")
        return self._add_value(_request(chat), name, "input")

    def _as_prefix(self, messages: Sequence[ChatMessage]) -> Prefix:
        """Finds that a prompt continues the one before, if the two share their message objects."""
        if isinstance(messages, Prefix):
            return messages
        earlier = self._conversation
        if len(messages) >= len(earlier) and all(map(operator.is_, earlier, messages)):
            earlier += messages[len(earlier) :]
        else:
            self._conversation = list(messages)
        return Prefix(self._conversation)

    def _add_rope(
        self, rope: Rope, part: str, unserializable: tuple[UnserializableField, ...] = ()
    ) -> Ref:
        rope, state = self._redactor.redact_rope(rope, part)
        self._new_values.append(self._delta_bases.add(rope, unserializable, state))
        return self._new_values[-1].ref

    def _take_values(self) -> list[Value]:
        kept = self._new_values
        self._new_values = []
        return kept

    def prepare(
        self, run: str, tags: Mapping[str, str]
    ) -> tuple[RunImport, ListedStatus, list[Score]]:
        trace = self._trace
        known = _known_times(trace.steps)
        started = min(known, default=now())
        self._learn_secrets()
        run_import = RunImport(self._run_started(run, started, tags), self._take_values())
        counted_below = _counted_below(trace.steps)
        for index, times in enumerate(_times(trace.steps, started)):
            record = self._record(index, times, is_counted_below=index in counted_below)
            run_import.add(self._capture.limited(record), self._take_values())
        # The first item belongs to the run, so each step's item is at the step's number.
        for number, raw in enumerate([trace.raw, *(step.raw for step in trace.steps)]):
            if raw is not UNSET and raw and not self._settings.limits_capture:
                source = self._add_value([{"step": number or None, "raw": raw}], "source")
                run_import.add(Note("source", source), self._take_values())
        # A run whose duration is unknown ends at the time at which it starts.
        ended = max(known, default=started)
        outcome = {} if trace.output is UNSET else {"value": trace.output}
        outcome = outcome_at_level(outcome, self._settings.capture_level("agent"))
        run_ended = RunEnded(trace.status, ended, self._add_value(outcome, "outcome"))
        run_import.add(run_ended, self._take_values())
        status = ListedStatus(trace.status, ended, len(trace.steps))
        return run_import, status, self.scores(run, started)

    def scores(self, run: str, started: int) -> list[Score]:
        """Returns the scores that the reader handed over, and those among the raw fields."""
        trace = self._trace
        found = list(in_raw(trace.raw, None))
        for number, step in enumerate(trace.steps, 1):
            found += in_raw(step.raw, number)
        for each in trace.scores:
            scored = None if each.step is None else each.step + 1
            found.append(
                SourceScore(each.name, each.value, scored, each.by, each.reason, each.time)
            )
        if self._settings.limits_capture:
            found = [each._replace(reason=None) for each in found]
        return as_scores(found, run, trace.format, started, self._redactor)

    def _learn_secrets(self) -> None:
        """Shows the redactor every secret field first, so that it also redacts earlier copies."""
        if not self._settings.redact.paths:
            return
        for step in self._trace.steps:
            for part, content in (("input", step.input), ("output", step.output)):
                if content is not UNSET:
                    self._redactor.redact_value(encode(content), part)

    def _run_started(self, run: str, started: int, tags: Mapping[str, str]) -> RunStarted:
        trace = self._trace
        source = {
            "format": trace.format,
            "id": trace.source_id,
            "has_times": bool(_known_times(trace.steps)),
            "warnings": trace.warnings,
        }
        unknown = dict.fromkeys(("python", "platform", "commit", "dirty"))
        run_input = None
        if trace.input is not UNSET:
            run_input = self._add_value(trace.input, "input", "input")
            run_input = at_level(run_input, self._settings.capture_level("agent"))
        labels = {**{_label(k): _label(v) for k, v in trace.tags.items() if k}, **tags}
        if trace.thread:
            labels.setdefault(threads.TAG, _label(trace.thread))
        return RunStarted(
            run=run,
            name=_label(self._redactor.redact_text(trace.name)) or trace.format,
            started=started,
            launch=self._add_value(asdict(Launch("", imported=trace.format)), "launch"),
            conditions=self._add_value({**unknown, "packages": {}, "source": source}, "conditions"),
            input=run_input,
            tags=self._redactor.redact_labels(labels),
        )

    def _record(self, index: int, times: _Times, *, is_counted_below: bool) -> StepRecord:
        step = self._trace.steps[index]
        name = _label(self._redactor.redact_text(step.name)) or step.kind
        step_output = step.output
        facts: Facts = fidelity_of(step)
        if chat := step.chat:
            name = "openai.chat"
            step_output = _response(chat)
            facts |= _model_facts(chat, is_counted_below)
        if step.call_id:
            facts["call_id"] = _label(step.call_id)
        if times.unmeasured:
            facts["unmeasured"] = times.unmeasured
        may_have_effect = step.kind in _EFFECT_KINDS if step.effect is None else step.effect
        has_output = step_output is not UNSET or step.status == "ok"
        return StepRecord(
            number=index + 1,
            kind=step.kind,
            name=name,
            status=step.status,
            started=times.started,
            elapsed=times.elapsed,
            input=self._add_input(step, name),
            output=self._add_value(step_output, f"{name} output", "output") if has_output else None,
            error=None if step.error is None else self._add_value(step.error, "error"),
            effect=self._settings.is_effect(name, may_have_effect),
            parent=step.parent + 1 if step.parent is not None and step.parent < index else 0,
            facts=facts,
            origin="imported",
        )


def _label(text: object) -> str:
    """Makes a name or a tag a short, single line of printable text."""
    return "".join(each if each.isprintable() else " " for each in str(text)[:_MAX_LABEL]).strip()


def _valid_time(time: int | None) -> int | None:
    return time if time is not None and 0 < time < LAST_TIMESTAMP else None


def _known_times(steps: list[TraceStep]) -> list[int]:
    times = (_valid_time(time) for step in steps for time in (step.started, step.ended))
    return [time for time in times if time is not None]


def _times(steps: list[TraceStep], clock: int) -> list[_Times]:
    """Returns each step's times. A step with no start time follows the step before it."""
    found = []
    for step in steps:
        started = _valid_time(step.started)
        ended = _valid_time(step.ended)
        unmeasured = []
        if started is None:
            unmeasured.append("started")
            started = clock + 1 if ended is None else min(clock + 1, ended)
        if step.status == "unknown":
            elapsed = None
        elif ended is None:
            unmeasured.append("ended")
            elapsed = 1
        else:
            elapsed = max(ended - started, 0)
        found.append(_Times(started, elapsed, unmeasured))
        clock = started + (elapsed or 0)
    return found


def _counted_below(steps: list[TraceStep]) -> set[int]:
    """Returns the steps that enclose a model call with token counts, which must not count twice."""
    enclosing: set[int] = set()
    for index, step in reversed(list(enumerate(steps))):
        chat = step.chat
        has_counts = chat is not None and (chat.input_tokens, chat.output_tokens) != (None, None)
        if step.parent is not None and (has_counts or index in enclosing):
            enclosing.add(step.parent)
    return enclosing


def _request(chat: Chat) -> Any:
    if chat.messages is None:
        return UNSET
    parts = {"model": chat.model, "tools": chat.tools or None, "messages": list(chat.messages)}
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


def _model_facts(chat: Chat, is_counted_below: bool) -> Facts:
    counts = {"input_tokens": chat.input_tokens, "output_tokens": chat.output_tokens}
    usage: dict[str, Any] = {k: n for k, n in counts.items() if n is not None and 0 <= n < 1 << 53}
    if is_counted_below:
        usage = {"absent": "the calls inside it have the counts"}
    elif len(usage) < len(counts):
        usage["absent"] = "the source gives no count"
    return {
        "model": None if chat.model is None else _label(chat.model),
        "answered_by": None if chat.answered_by is None else _label(chat.answered_by),
        "endpoint": None,
        "usage": usage,
    }
