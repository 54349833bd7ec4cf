"""Groups the spans of all files by trace, drops duplicates, and attaches their log events."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from runback.interop.spans.packing import PackedSpan, pack, unpack
from runback.interop.spans.span import Span


@dataclass
class SpanGroup:
    """The spans of one trace. Iterating over the group unpacks them, one at a time."""

    id: str
    members: list[tuple[PackedSpan, list[PackedSpan]]] = field(default_factory=list)
    """Each span, with its log records."""

    @property
    def bare(self) -> list[Span]:
        return [packed.bare for packed, _ in self.members]

    def __iter__(self) -> Iterator[Span]:
        for packed, records in self.members:
            span = unpack(packed)
            logs = [unpack(record) for record in records]
            span.events += [event for log in logs for event in log.events]
            span.lacks = [lack for each in (span, *logs) for lack in each.lacks]
            # Logfire announces each span, when it begins, with a pending span beneath it.
            if span.attributes.get("logfire.span_type") != "pending_span":
                yield span


def group_by_trace(spans: list[PackedSpan]) -> tuple[list[SpanGroup], int]:
    """Returns the groups in order of their start, and how many events and updates have no span."""
    updates: dict[str, list[PackedSpan]] = defaultdict(list)
    found: dict[tuple[str, str], PackedSpan] = {}
    logs: dict[tuple[str, str], dict[object, PackedSpan]] = defaultdict(dict)
    for index, packed in enumerate(spans):
        key = packed.bare.trace_id, packed.bare.id
        if packed.bare.is_update:
            updates[packed.bare.id].append(packed)
        elif packed.bare.is_log:
            event = packed.bare.events[0]
            identity = event.time, event.index, event.name, packed.content
            logs[key][identity if event.time else index] = packed
        elif key in found:
            found[key] = _fuller(found[key], packed)
        else:
            found[key] = packed
    groups: dict[str, SpanGroup] = {}
    for key, packed in found.items():
        if packed.bare.id in updates:
            packed = _updated(packed, updates.pop(packed.bare.id))
        records = sorted(logs.pop(key, {}).values(), key=lambda log: log.bare.events[0].time or 0)
        groups.setdefault(key[0], SpanGroup(key[0])).members.append((packed, records))
    orphan_names = (log.bare.events[0].name for each in logs.values() for log in each.values())
    ordered = sorted(groups.values(), key=lambda group: min(s.started or 0 for s in group.bare))
    orphan_count = sum(name.startswith("gen_ai.") for name in orphan_names)
    return ordered, orphan_count + sum(map(len, updates.values()))


def _updated(packed: PackedSpan, updates: list[PackedSpan]) -> PackedSpan:
    span = unpack(packed)
    new_scores = []
    for update in map(unpack, updates):
        for key, value in update.attributes.items():
            if value or key not in span.attributes:
                span.attributes[key] = value
        span.ended = update.ended or span.ended
        span.has_failed = update.has_failed or span.has_failed
        span.message = update.message or span.message
        new_scores += update.scores
    # The span's own score of such a name is a summary of the new ones.
    new_names = {score.name for score in new_scores}
    span.scores = [score for score in span.scores if score.name not in new_names] + new_scores
    return pack(span)


def _fuller(earlier: PackedSpan, later: PackedSpan) -> PackedSpan:
    """Returns the fuller of two copies of a span, with the scores of both."""
    fuller = max(earlier, later, key=_fullness)
    scores = earlier.bare.scores
    scores = scores + [score for score in later.bare.scores if score not in scores]
    return fuller._replace(bare=replace(fuller.bare, scores=scores))


def _fullness(packed: PackedSpan) -> tuple[bool, int]:
    """Ranks two copies of a span. A span can be exported while it is open, and again later."""
    return packed.bare.ended is not None, len(unpack(packed).attributes)
