"""Makes a tree of steps out of a tree of spans, so that every call is there once."""

from __future__ import annotations

import heapq
from collections import defaultdict

from msgspec import UNSET
from msgspec.structs import replace

from runback.interop.spans import prompts
from runback.interop.spans.reading import OTHER, Reading

TOTALS_ONLY = "the source gives only the totals of its agent, and not each call"


def link(readings: list[Reading]) -> list[Reading]:
    """Sets each one's parent, and gives them in order."""
    by_id = {reading.span.id: reading for reading in readings}
    roots = [reading for reading in readings if reading.span.parent is None]
    for reading in readings:
        reading.parent = by_id.get(reading.span.parent or "")
        # The span between the two was not exported.
        if reading.span.parent and not reading.parent and len(roots) == 1:
            reading.parent = roots[0] if _spans_start_of(roots[0], reading) else None
    seen: dict[Reading, Reading] = {}
    for start in readings:
        node: Reading | None = start
        while node and node not in seen:
            seen[node] = start
            if node.parent and seen.get(node.parent) is start:
                # Only damage makes a loop.
                node.parent = None
            node = node.parent
    return in_order(readings)


def in_order(readings: list[Reading]) -> list[Reading]:
    """As begun, but never before the parent: the clocks of two machines differ."""
    below = defaultdict(list)
    for index, reading in enumerate(readings):
        below[reading.parent].append((reading.span.started or 0, reading.span.ended or 0, index))
    ready, ordered = sorted(below[None]), []
    while ready:
        ordered.append(reading := readings[heapq.heappop(ready)[-1]])
        for child in below[reading]:
            heapq.heappush(ready, child)
    return ordered


def steps_of(readings: list[Reading], warnings: list[str]) -> list[Reading]:
    """Takes them in order, and leaves each step with the nearest step above it as its parent."""
    steps = _kept(readings, {each for each in readings if each.kind in (None, OTHER)})
    if any(step.is_exact for step in steps):
        return steps
    steps = _kept(steps, _merge_repeats(steps))
    for step in steps:
        # Some frameworks run the tools before they close the span of the call that asked for them.
        if step.parent and step.parent.kind == "model":
            step.parent = step.parent.parent
    return in_order(steps + _hand_down_totals(steps, warnings))


def _spans_start_of(outer: Reading, inner: Reading) -> bool:
    return (outer.span.started or 0) <= (inner.span.started or 0) <= (outer.span.ended or 0)


def _kept(readings: list[Reading], left_out: set[Reading]) -> list[Reading]:
    for reading in readings:
        if reading.parent and reading.parent in left_out:
            reading.parent = reading.parent.parent
    return [reading for reading in readings if reading not in left_out]


def _merge_repeats(steps: list[Reading]) -> set[Reading]:
    """Where a framework and the library beneath it both report a call, the outer takes in the
    inner. A model call around several others is their sum, and so an agent's work."""
    merged = set()
    below: dict[Reading | None, list[Reading]] = defaultdict(list)
    for step in reversed(steps):
        alike = [child for child in below[step] if child.kind == step.kind]
        if step.kind == "model" and len(alike) > 1:
            step.kind = "agent"
            step.input, step.output = step.prompt.messages or UNSET, step.reply.messages or UNSET
        elif len(alike) == 1 and (step.kind == "model" or _is_same_tool(step, alike[0])):
            _take_in(step, alike[0])
            merged.add(alike[0])
        below[step.parent].append(step)
    return merged


def _is_same_tool(outer: Reading, inner: Reading) -> bool:
    if outer.kind != "tool" or outer.name is None or outer.name != inner.name:
        return False
    if outer.call_id and inner.call_id:
        return outer.call_id == inner.call_id
    return UNSET in (outer.input, inner.input) or bool(outer.input == inner.input)


def _take_in(outer: Reading, inner: Reading) -> None:
    """The inner one is nearer to the wire, so it wins where both are as good."""
    outer.prompt = prompts.best(inner.prompt, outer.prompt)
    outer.reply = prompts.best(inner.reply, outer.reply)
    theirs, outer.chat = outer.chat, inner.chat
    if inner.is_estimated and not outer.is_estimated and theirs.input_tokens is not None:
        inner.chat.input_tokens = inner.chat.output_tokens = None
    elif inner.has_counts:
        outer.is_estimated = inner.is_estimated
    outer.offer_models(theirs.model, theirs.answered_by)
    outer.offer_tools(theirs.tools)
    outer.offer_settings(theirs.settings)
    outer.offer_counts(theirs.input_tokens, theirs.output_tokens)
    for side in ("input", "output"):
        if getattr(outer, side) is UNSET:
            setattr(outer, side, getattr(inner, side))
    outer.call_id = outer.call_id or inner.call_id
    outer.lacks += inner.lacks
    outer.attributes = {**outer.rest, **inner.rest}
    outer.taken = set()
    if outer.kind == "model":
        # The outer span can stay open while the tools run.
        outer.span = replace(inner.span, id=outer.span.id)
        outer.status = inner.status


def _hand_down_totals(steps: list[Reading], warnings: list[str]) -> list[Reading]:
    """An agent's counts are the sum of its calls, and count only where those have none."""
    added = []
    calls: dict[Reading | None, list[Reading]] = defaultdict(list)
    for step in reversed(steps):
        beneath = calls.pop(step, [])
        if step.kind == "model":
            beneath.append(step)
        elif step.kind == "agent" and step.has_counts and not any(c.has_counts for c in beneath):
            if not beneath:
                span = replace(step.span, attributes={}, events=[])
                beneath.append(call := Reading(span))
                call.kind, call.parent, call.lacks = "model", step, [TOTALS_ONLY]
                call.offer_models(step.chat.model, step.chat.answered_by)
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
