"""Assembles each group of spans into a trace.

The conventions parse each span, `tree` decides which spans are steps, and `calls` matches tools to
the model's calls. The spans that enclose all steps describe the run itself: its name, status, input
and output.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, cast

from msgspec import UNSET
from msgspec.json import encode
from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.log.vocabulary import RunStatus, StepKind
from runback.interop.errors import shape_errors_reported
from runback.interop.spans import conventions, tree
from runback.interop.spans.calls import with_calls
from runback.interop.spans.conventions import beeai, native
from runback.interop.spans.grouping import SpanGroup, group_by_trace
from runback.interop.spans.packing import PackedSpan
from runback.interop.spans.parsed_span import OTHER, ParsedSpan
from runback.interop.spans.prompts import KnownMessages, read_response
from runback.interop.spans.span import TraceSummary
from runback.interop.spans.values import with_prefix
from runback.interop.traces import Trace, TraceStep
from runback.providers.chat_format import ChatMessage, canonical_messages
from runback.providers.loose import as_dict, as_str, show

_SESSION = ("gen_ai.conversation.id", "session.id")


def assemble(spans: list[PackedSpan]) -> Iterator[Trace]:
    """Yields a trace for each trace id that involves an agent, in order of their start.

    Traces are made one at a time. If any cannot be made, the error comes after all the others.
    """
    groups, orphan_events = group_by_trace(spans)
    problems = []
    unrelated_traces = 0
    # The latest trace is held back, because the last one carries the warnings about the import.
    latest = None
    for group in groups:
        try:
            trace = _checked_trace(group)
        except Error as problem:
            problems.append(problem.message)
            continue
        if trace is None:
            unrelated_traces += 1
            continue
        if latest:
            yield latest
        latest = trace
    if latest:
        counts = {
            "Traces with no span of a model, a tool or an agent": unrelated_traces,
            "Log events and updates whose spans are in none of the files": orphan_events,
        }
        latest.warnings += [f"{what} are left out: {n}." for what, n in counts.items() if n]
        yield latest
    if problems:
        message = problems[0]
        if len(problems) > 1:
            message += f" Traces that cannot be read: {len(problems)}."
        raise Error(message, "The other traces are imported." if latest else "")
    if spans and not latest:
        raise _nothing_in(groups)


def assemble_one(spans: list[PackedSpan]) -> Trace | None:
    """Returns the trace of spans that share a trace id, or None if it involves no agent."""
    groups, _ = group_by_trace(spans)
    return _checked_trace(groups[0]) if groups else None


def _checked_trace(group: SpanGroup) -> Trace | None:
    with shape_errors_reported(f"Trace {group.id}"):
        return _trace(group)


def _nothing_in(groups: list[SpanGroup]) -> Error:
    if not groups:
        return Error(
            "There are log events or updates, but not the spans that they belong to.",
            "Import the file of spans and this file in one command.",
        )
    count = sum(len(group.members) for group in groups)
    return Error(
        f"No span is a model call, a tool call or an agent ({count} read).",
        "Export a trace of an agent that is instrumented for generative AI.",
    )


def _parse_spans(group: SpanGroup) -> Iterator[ParsedSpan]:
    """Parses the spans. Each prompt repeats the one before, so equal messages share one object."""
    known: dict[bytes, ChatMessage] = {}
    already_read: KnownMessages = {}
    is_beeai = any(packed.is_beeai for packed, _ in group.members)
    for span in beeai.regrouped(group) if is_beeai else group:
        parsed = conventions.read(span, already_read)
        messages = parsed.prompt.messages
        if parsed.kind == "model" and messages:
            messages[:] = [known.setdefault(encode(message), message) for message in messages]
            parsed.attributes = span.attributes = parsed.rest
        yield parsed


def _trace(group: SpanGroup) -> Trace | None:
    spans = tree.link(list(_parse_spans(group)))
    warnings = _unknown_convention_warnings(spans)
    span_parents = {parsed: parsed.parent for parsed in spans}
    steps = with_calls(tree.steps_of(spans, warnings))
    if not steps and not warnings and not any(parsed.is_native for parsed in spans):
        return None

    top_steps = [step for step in steps if step.parent is None]
    top_spans = [step for step in top_steps if step in span_parents]
    enclosing = _common_ancestors(top_spans or spans[:1], span_parents)
    has_one_root = len(top_steps) == 1 and len(steps) > 1
    if has_one_root and top_steps[0].kind == "agent" and not top_steps[0].is_native:
        # The agent around everything is the run itself, and not a step.
        enclosing = list(dict.fromkeys([top_steps[0], *enclosing]))
        steps = steps[1:]
    else:
        top_set = set(top_steps)
        enclosing = [parsed for parsed in enclosing if parsed not in top_set]

    if any(step.is_estimated for step in steps):
        warnings.append("The tracer sent no token counts, so these are Langfuse's estimates.")
    if not any(parsed.is_native for parsed in spans):
        warnings += _content_warnings(steps)
    summary = next((span.summary for span in group.bare if span.summary), TraceSummary())
    outermost = (enclosing or top_steps or spans)[0]
    enclosing_set = set(enclosing)
    indexes: dict[ParsedSpan | None, int] = {step: index for index, step in enumerate(steps)}
    tags = {**_tags([*enclosing, *steps]), **summary.tags}
    scores = list(summary.scores)
    for parsed in spans:
        # A score on the root is about the whole run, even if the root is also a step.
        scored_step = indexes.get(parsed) if parsed.span.parent else None
        scores += [replace(score, step=scored_step) for score in parsed.span.scores]
    return Trace(
        source_id=group.id,
        format=group.bare[0].format,
        name=summary.name or outermost.name or outermost.span.name or "trace",
        steps=[_step(step, indexes.get(step.parent)) for step in steps],
        status=_status(enclosing or top_steps[-1:]),
        input=_input(summary, enclosing, steps),
        output=_output(summary, enclosing, steps),
        tags=tags,
        thread=next((each.thread for each in spans if each.thread), tags.get("session")),
        warnings=warnings,
        raw=[_raw(each) for each in spans if each.kind in (None, OTHER) or each in enclosing_set],
        scores=scores,
    )


def _common_ancestors(
    spans: list[ParsedSpan], parents: dict[ParsedSpan, ParsedSpan | None]
) -> list[ParsedSpan]:
    """Returns the spans that contain all of these, outermost first. A span contains itself."""
    path: list[ParsedSpan] = []
    node = spans[0] if spans else None
    while node:
        path.append(node)
        node = parents.get(node)
    # Each of the other spans climbs only as far as a span that was visited before.
    visited = {node: index for index, node in enumerate(path)}
    innermost = 0
    for span in spans[1:]:
        node = span
        while node and node not in visited:
            visited[node] = 0
            node = parents.get(node)
        innermost = max(innermost, visited[node] if node else len(path))
    return path[innermost:][::-1]


def _unknown_convention_warnings(parsed_spans: list[ParsedSpan]) -> list[str]:
    found: dict[str, list[str]] = defaultdict(list)
    for parsed in parsed_spans:
        if keys := conventions.unread_attributes(parsed):
            found[parsed.span.scope or parsed.span.name] += keys
    return [
        f"The spans of {source!r} are in an unknown dialect, and these attributes are not read: "
        f"{', '.join(sorted(set(keys))[:5])}."
        for source, keys in found.items()
    ]


def _content_warnings(steps: list[ParsedSpan]) -> list[str]:
    if not steps:
        return ["The run has no steps, because no span could be read as a model or a tool call."]
    calls = [step for step in steps if step.kind == "model"]
    if calls:
        has_content = any(call.prompt.messages or call.reply.messages for call in calls)
    else:
        has_content = any((step.input, step.output) != (UNSET, UNSET) for step in steps)
    if has_content:
        return []
    return [
        f"Its {'model calls' if calls else 'steps'} have only metadata. The tracer captured no "
        "content, or wrote it in a dialect that Runback does not read."
    ]


def _status(enclosing: list[ParsedSpan]) -> RunStatus:
    for parsed in enclosing:
        if exported := parsed.text(native.RUN_STATUS):
            return cast(RunStatus, exported) if exported in ("ok", "failed") else "interrupted"
    statuses = {parsed.status for parsed in enclosing}
    if "error" in statuses:
        return "failed"
    return "interrupted" if "unknown" in statuses else "ok"


def _input(summary: TraceSummary, enclosing: list[ParsedSpan], steps: list[ParsedSpan]) -> Any:
    for value in (summary.input, *(each.input for each in enclosing)):
        if value is not UNSET:
            return value
    prompt = next((step.prompt.messages for step in steps if step.kind == "model"), None)
    return _last_said(prompt, "user", UNSET)


def _output(summary: TraceSummary, enclosing: list[ParsedSpan], steps: list[ParsedSpan]) -> Any:
    given = [summary.output, *(each.output for each in enclosing)]
    value = next((each for each in given if each is not UNSET), UNSET)
    if any(parsed.is_native for parsed in enclosing):
        return value
    if value is not UNSET and read_response(value) is None:
        messages = canonical_messages(as_dict(value).get("messages", value), [])
        return _last_said(messages, "assistant", value)
    last = next((step.answer for step in reversed(steps) if step.kind == "model"), None)
    return last["content"] if last and "tool_calls" not in last else value


def _last_said(messages: list[ChatMessage] | None, role: str, default: Any) -> Any:
    contents = [message["content"] for message in messages or () if message["role"] == role]
    return contents[-1] if contents and contents[-1] is not None else default


def _tags(parsed_spans: list[ParsedSpan]) -> dict[str, str]:
    tags: dict[str, str] = {}
    for parsed in reversed(parsed_spans):
        if parsed.is_native:
            tags |= {
                key: show(value)
                for key, value in with_prefix(parsed.attributes, native.TAG).items()
            }
            continue
        if session := parsed.text(*_SESSION):
            tags["session"] = session
        service = parsed.span.service
        if service and not service.startswith("unknown_service"):
            tags["service"] = service
    return tags


def _step(parsed: ParsedSpan, parent: int | None) -> TraceStep:
    span = parsed.span
    step = TraceStep(
        kind=cast(StepKind, parsed.kind or "agent"),
        name=parsed.name or span.name or "unnamed",
        parent=parent,
        status=parsed.status,
        started=span.started,
        ended=None if parsed.status == "unknown" else span.ended,
        error=_error(parsed) if parsed.status == "error" else None,
        call_id=parsed.call_id,
        effect=parsed.effect,
        lacks=list(dict.fromkeys([*parsed.lacks, *parsed.prompt.lacks, *parsed.reply.lacks])),
    )
    if parsed.kind == "model":
        model = parsed.chat.model or parsed.chat.answered_by
        messages = parsed.prompt.messages
        step.chat = replace(parsed.chat, model=model, messages=messages, reply=parsed.answer)
    else:
        step.input = parsed.input
        step.output = parsed.output
    if span.id:
        step.raw = _raw(parsed, has_content=step.chat is not None and not step.lacks)
    return step


def _raw(parsed: ParsedSpan, *, has_content: bool = False) -> dict[str, Any]:
    """Returns what a span has beyond its step's fields, or all of a span that is not a step."""
    span = parsed.span
    attributes = parsed.rest if parsed.kind not in (None, OTHER) else span.attributes
    is_held = has_content and parsed.prompt.messages and parsed.reply.messages
    events = [
        {"name": event.name, "attributes": event.attributes, "body": event.body}
        for event in span.events
        if not (is_held and event.name.startswith("gen_ai."))
    ]
    raw: dict[str, Any] = {"span_id": span.id, "parent_id": span.parent, "name": span.name}
    raw["attributes"] = attributes
    if events:
        raw["events"] = events
    return raw


def _error(parsed: ParsedSpan) -> str | None:
    exceptions = [event.attributes for event in parsed.span.events if event.name == "exception"]
    last = exceptions[-1] if exceptions else {}
    parts = [as_str(last.get("exception.type")), as_str(last.get("exception.message"))]
    described = ": ".join(part for part in parts if part)
    return described or parsed.span.message or parsed.text("error.type")
