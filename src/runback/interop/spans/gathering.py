"""Sorts the spans of all files by trace, each once and with its log events."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from runback.interop.spans.packing import Packed, unpack
from runback.interop.spans.span import Span


@dataclass
class Group:
    """The spans of one trace. Each is unpacked anew when its turn comes."""

    id: str
    members: list[tuple[Packed, list[Packed]]] = field(default_factory=list)
    """Each span, with its log records."""

    @property
    def bare(self) -> list[Span]:
        return [packed.bare for packed, _ in self.members]

    def __iter__(self) -> Iterator[Span]:
        for packed, records in self.members:
            span, logs = unpack(packed), list(map(unpack, records))
            span.events += [event for log in logs for event in log.events]
            span.lacks = [lack for each in (span, *logs) for lack in each.lacks]
            # Logfire announces each span, when it begins, with a pending one beneath it.
            if span.attributes.get("logfire.span_type") != "pending_span":
                yield span


def gather(spans: list[Packed]) -> tuple[list[Group], int]:
    """The groups in the order begun, and how many events about a model have no span."""
    found: dict[tuple[str, str], Packed] = {}
    logs: dict[tuple[str, str], dict[object, Packed]] = defaultdict(dict)
    for index, packed in enumerate(spans):
        key = packed.bare.trace_id, packed.bare.id
        if packed.bare.is_log:
            event = packed.bare.events[0]
            identity = event.time, event.place, event.name, packed.content
            logs[key][identity if event.time else index] = packed
        elif key not in found or _fullness(packed) > _fullness(found[key]):
            found[key] = packed
    groups: dict[str, Group] = {}
    for key, packed in found.items():
        records = sorted(logs.pop(key, {}).values(), key=lambda log: log.bare.events[0].time or 0)
        groups.setdefault(key[0], Group(key[0])).members.append((packed, records))
    strays = (log.bare.events[0].name for each in logs.values() for log in each.values())
    ordered = sorted(groups.values(), key=lambda group: min(s.started or 0 for s in group.bare))
    return ordered, sum(name.startswith("gen_ai.") for name in strays)


def _fullness(packed: Packed) -> tuple[bool, int]:
    return packed.bare.ended is not None, len(unpack(packed).attributes)
