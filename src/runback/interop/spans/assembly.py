"""Makes a trace of each group of spans."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec import UNSET
from msgspec.json import encode
from msgspec.structs import replace

from runback.core.errors import Error
from runback.interop.refusing import blaming
from runback.interop.spans import conventions, tree
from runback.interop.spans.calls import with_calls
from runback.interop.spans.conventions import beeai, own
from runback.interop.spans.gathering import Group, gather
from runback.interop.spans.messages import read_messages
from runback.interop.spans.packing import Packed
from runback.interop.spans.prompts import read_response
from runback.interop.spans.reading import OTHER, Reading
from runback.interop.spans.span import Summary
from runback.interop.spans.values import below
from runback.interop.traces import ChatMessage, Trace, TraceStep
from runback.providers.loose import as_dict, as_str, show

_SESSION = ("gen_ai.conversation.id", "session.id")


def assemble(spans: list[Packed]) -> Iterator[Trace]:
    """One trace for each trace id that has to do with an agent, in the order begun. They are made
    one at a time, and the error about any that cannot be made comes after all the others."""
    groups, strays = gather(spans)
    last, left_out, problems = None, 0, []
    for group in groups:
        try:
            with blaming(f"Trace {group.id}"):
                trace = _trace(group)
        except Error as problem:
            problems.append(problem.message)
            continue
        if trace and last:
            yield last
        last, left_out = trace or last, left_out + (trace is None)
    if last:
        counts = {
            "Traces with no span of a model, a tool or an agent": left_out,
            "Log events whose spans are in none of the files": strays,
        }
        last.warnings += [f"{what} are left out: {n}." for what, n in counts.items() if n]
        yield last
    if problems:
        more = f" Traces that cannot be read: {len(problems)}." * (len(problems) > 1)
        raise Error(problems[0] + more, "The other traces are imported." if last else "")
    if spans and not last:
        raise _nothing_in(groups)


def _nothing_in(groups: list[Group]) -> Error:
    if not groups:
        return Error(
            "There are log events, but not the spans that they belong to.",
            "Import the file of spans and the file of logs in one command.",
        )
    count = sum(len(group.members) for group in groups)
    return Error(
        f"No span is a model call, a tool call or an agent ({count} read).",
        "Export a trace of an agent that is instrumented for generative AI.",
    )


def _readings(group: Group) -> Iterator[Reading]:
    """Each prompt repeats the one before, so every message is held only once."""
    known: dict[bytes, ChatMessage] = {}
    for span in beeai.regrouped(group):
        reading = conventions.read(span)
        if reading.kind == "model" and (messages := reading.prompt.messages):
            messages[:] = [known.setdefault(encode(message), message) for message in messages]
            reading.attributes = span.attributes = reading.rest
        yield reading


def _trace(group: Group) -> Trace | None:
    spans, readings = group.bare, tree.link(list(_readings(group)))
    warnings = _unknown_dialects(readings)
    above = {reading: reading.parent for reading in readings}
    steps = with_calls(tree.steps_of(readings, warnings))
    if not steps and not warnings and not any(reading.is_exact for reading in readings):
        return None
    tops = [step for step in steps if step.parent is None]
    around = _around([top for top in tops if top in above] or readings[:1], above)
    # The agent around everything is the run itself.
    if len(tops) == 1 < len(steps) and tops[0].kind == "agent" and not tops[0].is_exact:
        around, steps = list(dict.fromkeys([tops[0], *around])), steps[1:]
    else:
        on_top = set(tops)
        around = [reading for reading in around if reading not in on_top]
    if any(step.is_estimated for step in steps):
        warnings.append("The tracer sent no token counts, so these are Langfuse's estimates.")
    summary = next((span.summary for span in spans if span.summary), Summary())
    head = around[0] if around else (tops or readings)[0]
    outer = set(around)
    places = {step: index for index, step in enumerate(steps)}
    return Trace(
        source_id=group.id,
        format=spans[0].format,
        name=summary.name or head.name or head.span.name or "trace",
        steps=[_step(step, places.get(step.parent) if step.parent else None) for step in steps],
        status=_status(around or tops[-1:]),
        input=_input(summary, around, steps),
        output=_output(summary, around, steps),
        tags={**_tags([*around, *steps]), **summary.tags},
        warnings=warnings,
        raw=[_raw(each) for each in readings if each.kind in (None, OTHER) or each in outer],
    )


def _around(tops: list[Reading], above: dict[Reading, Reading | None]) -> list[Reading]:
    """The spans that hold all of these, from the outermost."""
    path: list[Reading] = []
    node = tops[0] if tops else None
    while node:
        path.append(node)
        node = above.get(node)
    # Each of the others climbs only as far as a span that was passed before.
    passed = {node: index for index, node in enumerate(path)}
    innermost = 0
    for top in tops[1:]:
        node = top
        while node and node not in passed:
            passed[node], node = 0, above.get(node)
        innermost = max(innermost, passed[node] if node else len(path))
    return path[innermost:][::-1]


def _unknown_dialects(readings: list[Reading]) -> list[str]:
    found: dict[str, list[str]] = defaultdict(list)
    for reading in readings:
        if keys := conventions.unread(reading):
            found[reading.span.scope or reading.span.name] += keys
    return [
        f"The spans of {source!r} are in an unknown dialect, and these attributes are not read: "
        f"{', '.join(sorted(set(keys))[:5])}."
        for source, keys in found.items()
    ]


def _status(around: list[Reading]) -> str:
    if exact := next(filter(None, (each.text(own.RUN_STATUS) for each in around)), None):
        return exact if exact in ("ok", "failed") else "interrupted"
    statuses = {reading.status for reading in around}
    return "failed" if "error" in statuses else "interrupted" if "unknown" in statuses else "ok"


def _input(summary: Summary, around: list[Reading], steps: list[Reading]) -> Any:
    for value in (summary.input, *(each.input for each in around)):
        if value is not UNSET:
            return value
    prompt = next((step.prompt.messages for step in steps if step.kind == "model"), None)
    return _last_said(prompt, "user", UNSET)


def _output(summary: Summary, around: list[Reading], steps: list[Reading]) -> Any:
    given = [summary.output, *(each.output for each in around)]
    value = next((each for each in given if each is not UNSET), UNSET)
    if any(reading.is_exact for reading in around):
        return value
    if value is not UNSET and read_response(value) is None:
        messages = read_messages(as_dict(value).get("messages", value), [])
        return _last_said(messages, "assistant", value)
    last = next((step.answer for step in reversed(steps) if step.kind == "model"), None)
    return last["content"] if last and "tool_calls" not in last else value


def _last_said(messages: list[dict[str, Any]] | None, role: str, default: Any) -> Any:
    said = [message["content"] for message in messages or () if message["role"] == role]
    return said[-1] if said and said[-1] is not None else default


def _tags(readings: list[Reading]) -> dict[str, str]:
    tags: dict[str, str] = {}
    for reading in reversed(readings):
        if reading.is_exact:
            tags |= {key: show(value) for key, value in below(reading.attributes, own.TAG).items()}
            continue
        if session := reading.text(*_SESSION):
            tags["session"] = session
        if not (service := reading.span.service or "unknown_service").startswith("unknown_service"):
            tags["service"] = service
    return tags


def _step(reading: Reading, parent: int | None) -> TraceStep:
    span = reading.span
    step = TraceStep(
        kind=reading.kind or "agent",
        name=reading.name or span.name or "unnamed",
        parent=parent,
        status=reading.status,
        started=span.started,
        ended=None if reading.status == "unknown" else span.ended,
        error=_error(reading) if reading.status == "error" else None,
        call_id=reading.call_id,
        effect=reading.effect,
        lacks=list(dict.fromkeys([*reading.lacks, *reading.prompt.lacks, *reading.reply.lacks])),
    )
    if reading.kind == "model":
        model = reading.chat.model or reading.chat.answered_by
        messages = reading.prompt.messages
        step.chat = replace(reading.chat, model=model, messages=messages, reply=reading.answer)
    else:
        step.input, step.output = reading.input, reading.output
    if span.id:
        step.raw = _raw(reading, has_content=step.chat is not None and not step.lacks)
    return step


def _raw(reading: Reading, *, has_content: bool = False) -> dict[str, Any]:
    """Without the content that a step holds. A span that is no step keeps all of its own."""
    span = reading.span
    attributes = reading.rest if reading.kind not in (None, OTHER) else span.attributes
    is_held = has_content and reading.prompt.messages and reading.reply.messages
    events = [
        {"name": event.name, "attributes": event.attributes, "body": event.body}
        for event in span.events
        if not (is_held and event.name.startswith("gen_ai."))
    ]
    raw = {"span_id": span.id, "parent_id": span.parent, "name": span.name}
    return {**raw, "attributes": attributes, **({"events": events} if events else {})}


def _error(reading: Reading) -> str | None:
    raised = [event.attributes for event in reading.span.events if event.name == "exception"]
    parts = [
        as_str(each.get(f"exception.{key}")) for each in raised[-1:] for key in ("type", "message")
    ]
    return ": ".join(filter(None, parts)) or reading.span.message or reading.text("error.type")
