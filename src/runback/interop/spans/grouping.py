"""Groups the spans of all files by trace, drops duplicates, and attaches their log events."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from runback.interop.spans.packing import PackedSpan, unpack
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
    """Returns the groups in order of their start, and the number of model events with no span."""
    found: dict[tuple[str, str], PackedSpan] = {}
    logs: dict[tuple[str, str], dict[object, PackedSpan]] = defaultdict(dict)
    for index, packed in enumerate(spans):
        key = packed.bare.trace_id, packed.bare.id
        if packed.bare.is_log:
            event = packed.bare.events[0]
            identity = event.time, event.index, event.name, packed.content
            logs[key][identity if event.time else index] = packed
        elif key not in found or _fullness(packed) > _fullness(found[key]):
            found[key] = packed
    groups: dict[str, SpanGroup] = {}
    for key, packed in found.items():
        records = sorted(logs.pop(key, {}).values(), key=lambda log: log.bare.events[0].time or 0)
        groups.setdefault(key[0], SpanGroup(key[0])).members.append((packed, records))
    orphan_names = (log.bare.events[0].name for each in logs.values() for log in each.values())
    ordered = sorted(groups.values(), key=lambda group: min(s.started or 0 for s in group.bare))
    return ordered, sum(name.startswith("gen_ai.") for name in orphan_names)


def _fullness(packed: PackedSpan) -> tuple[bool, int]:
    """Ranks two copies of a span. A span can be exported while it is open, and again later."""
    return packed.bare.ended is not None, len(unpack(packed).attributes)
