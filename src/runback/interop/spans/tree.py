"""Turns a tree of spans into a tree of steps, in which every call appears once."""

from __future__ import annotations

import heapq
from collections import defaultdict

from msgspec import UNSET
from msgspec.structs import replace

from runback.interop.spans import prompts
from runback.interop.spans.parsed_span import OTHER, ParsedSpan

TOTALS_ONLY = "the source gives only the totals of its agent, and not each call"


def link(spans: list[ParsedSpan]) -> list[ParsedSpan]:
    """Sets the parent of each span, and returns the spans in order."""
    by_id = {parsed.span.id: parsed for parsed in spans}
    roots = [parsed for parsed in spans if parsed.span.parent is None]
    for parsed in spans:
        parsed.parent = by_id.get(parsed.span.parent or "")
        # A span whose parent was not exported goes under the root, if it began during the root.
        is_orphan = parsed.span.parent and not parsed.parent
        if is_orphan and len(roots) == 1 and _starts_during(parsed, roots[0]):
            parsed.parent = roots[0]
    _break_cycles(spans)
    return in_order(spans)


def _break_cycles(spans: list[ParsedSpan]) -> None:
    """In a damaged file, a span can be its own ancestor."""
    reached_from: dict[ParsedSpan, ParsedSpan] = {}
    for start in spans:
        node: ParsedSpan | None = start
        while node and node not in reached_from:
            reached_from[node] = start
            if node.parent and reached_from.get(node.parent) is start:
                node.parent = None
            node = node.parent


def in_order(spans: list[ParsedSpan]) -> list[ParsedSpan]:
    """Sorts spans by start time, but never before their parent, because clocks can differ."""
    children = defaultdict(list)
    for index, parsed in enumerate(spans):
        children[parsed.parent].append((parsed.span.started or 0, parsed.span.ended or 0, index))
    ready = sorted(children[None])
    ordered = []
    while ready:
        _, _, index = heapq.heappop(ready)
        ordered.append(spans[index])
        for child in children[spans[index]]:
            heapq.heappush(ready, child)
    return ordered


def steps_of(parsed_spans: list[ParsedSpan], warnings: list[str]) -> list[ParsedSpan]:
    """Returns those of the ordered spans that are steps, with the nearest step above as parent."""
    steps = _kept(parsed_spans, {each for each in parsed_spans if each.kind in (None, OTHER)})
    if any(step.is_native for step in steps):
        return steps
    steps = _kept(steps, _merge_repeats(steps))
    for step in steps:
        # Some frameworks run the tools before they close the span of the call that asked for them.
        if step.parent and step.parent.kind == "model":
            step.parent = step.parent.parent
    return in_order(steps + _hand_down_totals(steps, warnings))


def _starts_during(inner: ParsedSpan, outer: ParsedSpan) -> bool:
    return (outer.span.started or 0) <= (inner.span.started or 0) <= (outer.span.ended or 0)


def _kept(parsed_spans: list[ParsedSpan], left_out: set[ParsedSpan]) -> list[ParsedSpan]:
    """Removes spans from an ordered list, and moves their children up to their parents."""
    for parsed in parsed_spans:
        if parsed.parent and parsed.parent in left_out:
            parsed.parent = parsed.parent.parent
    return [parsed for parsed in parsed_spans if parsed not in left_out]


def _merge_repeats(steps: list[ParsedSpan]) -> set[ParsedSpan]:
    """Merges the spans that report one call twice, and returns those that were merged away.

    A framework and the library beneath it may both report a call. The outer span then absorbs the
    inner span. A model span around several others is their sum, so it becomes an agent step.
    """
    merged = set()
    children: dict[ParsedSpan | None, list[ParsedSpan]] = defaultdict(list)
    for step in reversed(steps):
        alike = [child for child in children[step] if child.kind == step.kind]
        if step.kind == "model" and len(alike) > 1:
            step.kind = "agent"
            step.input = step.prompt.messages or UNSET
            step.output = step.reply.messages or UNSET
        elif len(alike) == 1 and (step.kind == "model" or _is_same_tool(step, alike[0])):
            _absorb(step, alike[0])
            merged.add(alike[0])
        children[step.parent].append(step)
    return merged


def _is_same_tool(outer: ParsedSpan, inner: ParsedSpan) -> bool:
    if outer.kind != "tool" or outer.name is None or outer.name != inner.name:
        return False
    if outer.call_id and inner.call_id:
        return outer.call_id == inner.call_id
    return UNSET in (outer.input, inner.input) or bool(outer.input == inner.input)


def _absorb(outer: ParsedSpan, inner: ParsedSpan) -> None:
    """The inner span is nearer to the real call, so it wins where both are equally good."""
    outer.prompt = prompts.best(inner.prompt, outer.prompt)
    outer.reply = prompts.best(inner.reply, outer.reply)
    fallback = outer.chat
    outer.chat = inner.chat
    if inner.is_estimated and not outer.is_estimated and fallback.input_tokens is not None:
        inner.chat.input_tokens = inner.chat.output_tokens = None
    elif inner.has_counts:
        outer.is_estimated = inner.is_estimated
    outer.offer_models(fallback.model, fallback.answered_by)
    outer.offer_tools(fallback.tools)
    outer.offer_settings(fallback.settings)
    outer.offer_counts(fallback.input_tokens, fallback.output_tokens)
    if outer.input is UNSET:
        outer.input = inner.input
    if outer.output is UNSET:
        outer.output = inner.output
    outer.call_id = outer.call_id or inner.call_id
    outer.lacks += inner.lacks
    outer.attributes = {**outer.rest, **inner.rest}
    outer.taken = set()
    if outer.kind == "model":
        # The outer span can stay open while the tools run, so the inner span has the right times.
        outer.span = replace(inner.span, id=outer.span.id)
        outer.status = inner.status


def _hand_down_totals(steps: list[ParsedSpan], warnings: list[str]) -> list[ParsedSpan]:
    """Gives an agent's token counts to its model call, if no call beneath it has counts.

    An agent with no model call gets one that stands for them all. These new steps are returned.
    """
    added = []
    calls: dict[ParsedSpan | None, list[ParsedSpan]] = defaultdict(list)
    for step in reversed(steps):
        beneath = calls.pop(step, [])
        if step.kind == "model":
            beneath.append(step)
        elif step.kind == "agent" and step.has_counts and not any(c.has_counts for c in beneath):
            if not beneath:
                call = _call_for_totals(step)
                beneath.append(call)
                added.append(call)
            if len(beneath) == 1:
                beneath[0].offer_counts(step.chat.input_tokens, step.chat.output_tokens)
            else:
                warnings.append(
                    f"The token counts of {step.name or step.span.name} are left out: the source "
                    f"does not share them among its {len(beneath)} model calls."
                )
        calls[step.parent] += beneath
    return added


def _call_for_totals(agent: ParsedSpan) -> ParsedSpan:
    call = ParsedSpan(replace(agent.span, attributes={}, events=[]))
    call.kind = "model"
    call.parent = agent
    call.lacks = [TOTALS_ONLY]
    call.offer_models(agent.chat.model, agent.chat.answered_by)
    return call
