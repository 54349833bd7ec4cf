"""What a run's journal is made of: an opening, receipts, a closing and more, in one hash chain.

Entries hold no content, only `Ref`s, so content can be removed and the chain still verifies. They
are stored as arrays: a field may be added at the end, with a default, and none may move.
Times are microseconds since 1970, and no two moments in a run are equal.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import msgspec
from blake3 import blake3
from msgspec.structs import astuple

from runback.core.values.hashing import Ref

if TYPE_CHECKING:
    from runback.core.log.facts import Facts
    from runback.core.log.vocabulary import Origin, RunStatus, StepKind, StepStatus
else:
    # msgspec enforces annotations, and an entry from another version may hold other strings.
    Origin = RunStatus = StepKind = StepStatus = str
    Facts = dict[str, Any]

_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
LAST_TIMESTAMP = 7_258_118_400_000_000
"""The start of the year 2200, in microseconds. A later time is forged or in the wrong unit."""


def to_datetime(microseconds: int) -> dt.datetime:
    """Converts a timestamp to a datetime. It is clamped, because a bundle may state any time."""
    return _EPOCH + dt.timedelta(microseconds=min(max(microseconds, 0), LAST_TIMESTAMP))


class _Entry(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    def refs(self) -> tuple[Ref | None, ...]:
        return ()


class ForkPoint(_Entry, frozen=True):
    """Where a fork leaves its parent. `length` and `link` pin the parent's journal as it was."""

    run: str
    at: int
    length: int
    link: bytes


class RunStarted(_Entry, frozen=True, tag=0):
    run: str
    name: str
    started: int
    launch: Ref
    conditions: Ref
    input: Ref | None = None
    tags: dict[str, str] = {}
    identity: str | None = None
    branch: ForkPoint | None = None
    policy: Ref | None = None
    """The settings, where there was a file of them."""

    def refs(self) -> tuple[Ref | None, ...]:
        return self.launch, self.conditions, self.input, self.policy


class StepRecord(_Entry, frozen=True, tag=1):
    """A step as it stood when written. Of two receipts with one number, the later holds."""

    number: int
    kind: StepKind
    name: str
    status: StepStatus
    started: int
    input: Ref
    elapsed: int | None = None
    output: Ref | None = None
    effect: bool = False
    parent: int = 0
    task: str = ""
    facts: Facts = {}
    has_waited: bool = False
    """Whether it let other asyncio tasks run before it answered."""
    origin: Origin = "live"
    error: Ref | None = None
    """What it raised. A stream that was cut has an output too."""
    printed: Ref | None = None
    edits: Ref | None = None
    """The arguments that it changed in place, as it left them."""
    asked: Ref | None = None
    """The agent's own request, where a fork sent another or a person edited it."""
    version: str | None = None
    retry_of: int | None = None
    schema: Ref | None = None
    files: tuple[bytes, bytes] | None = None
    """The workspace's snapshots from just before and just after it."""
    checkpoint: str | None = None
    """The name of the checkpoint that a rule took just before it."""
    undoes: tuple[int, ...] = ()
    is_void: bool = False
    """Whether a resumed run did this over, so that it matches nothing any more."""

    @property
    def ended(self) -> int | None:
        return None if self.elapsed is None else self.started + self.elapsed

    @property
    def request(self) -> Ref:
        return self.asked or self.input

    @property
    def is_replaced(self) -> bool:
        """Whether its result came from a fork's change or a person, and not from its own code."""
        return self.origin in ("override", "simulated")

    def refs(self) -> tuple[Ref | None, ...]:
        return (
            self.asked,
            self.input,
            self.output,
            self.error,
            self.printed,
            self.edits,
            self.schema,
        )


class RunEnded(_Entry, frozen=True, tag=2):
    status: RunStatus
    ended: int
    outcome: Ref
    sources: Ref | None = None
    """The hash of each of the user's own files that the run loaded."""

    def refs(self) -> tuple[Ref | None, ...]:
        return self.outcome, self.sources


class Note(_Entry, frozen=True, tag=3):
    """What is no step: a list of `readings`, `gaps` or `files`, or of what `mcp` servers listed."""

    topic: str
    items: Ref

    def refs(self) -> tuple[Ref | None, ...]:
        return (self.items,)


class RunResumed(_Entry, frozen=True, tag=4):
    """The run goes on. An earlier closing no longer holds, and a rollback takes effect."""

    started: int
    conditions: Ref | None = None
    policy: Ref | None = None
    at: int | None = None
    """The start of an attempt that is made afresh, as if the run had been rolled back to there."""
    optional: tuple[int, ...] = ()
    """The steps that the last life took on its way out."""

    def refs(self) -> tuple[Ref | None, ...]:
        return self.conditions, self.policy


class RollbackMarker(_Entry, frozen=True, tag=5):
    """A rollback to just before step `at`. It is written when it begins, and again when it ends."""

    at: int
    time: int
    left: tuple[int, ...] | None = None
    """At its end: the effects that still stand."""
    has_files_left: bool = False
    """At its end: whether some files could not be put back."""

    @property
    def is_clean(self) -> bool:
        return self.left == () and not self.has_files_left


class Snapshot(_Entry, frozen=True, tag=6):
    """The workspace at a moment that is no step's: when the run came to its `start` or `end` or
    was `resumed`, as it was `saved` before a restore and `restored` by it, or as it was `found`
    before an agent caught up."""

    purpose: str
    time: int
    root: bytes
    digest: bytes
    commit: str | None = None


class ContentPruned(_Entry, frozen=True, tag=7):
    """The run's content was removed. Nothing but another of these follows one."""

    time: int
    stage: int
    """Its place in `retention.STAGES`."""
    values: tuple[Ref, ...] = ()
    snapshots: tuple[bytes, ...] = ()
    """All that it still holds: what never expires, and what its forks need."""
    former: tuple[tuple[int, bytes], ...] = ()
    """If the entries were rewritten: a length and its link as they were, for each fork and for the
    end."""

    def refs(self) -> tuple[Ref | None, ...]:
        return self.values


Entry: TypeAlias = (
    RunStarted
    | StepRecord
    | RunEnded
    | Note
    | RunResumed
    | RollbackMarker
    | Snapshot
    | ContentPruned
)

unpack_entry = msgspec.msgpack.Decoder(Entry).decode
_pack = msgspec.msgpack.Encoder().encode
_SELDOM = StepRecord.__struct_fields__.index("origin")
_USUAL = StepRecord.__struct_defaults__[_SELDOM - len(StepRecord.__struct_fields__) :]


def pack_entry(entry: Entry) -> bytes:
    """Most receipts need none of their later fields, and are stored without them."""
    if type(entry) is StepRecord and (fields := astuple(entry))[_SELDOM:] == _USUAL:
        usual = [_short(field) if type(field) is Ref else field for field in fields[:_SELDOM]]
        return _pack((StepRecord.__struct_config__.tag, *usual))
    return _pack(entry)


def _short(ref: Ref) -> object:
    return ref if ref.unserializable or ref.state else (ref.digest, ref.size)


E = TypeVar("E", bound=_Entry)


def with_refs(entry: E, change: Callable[[Ref], Ref]) -> E:
    fields = msgspec.structs.asdict(entry).items()
    return msgspec.structs.replace(entry, **{n: change(f) for n, f in fields if type(f) is Ref})


def link_after(previous: bytes, packed: bytes) -> bytes:
    return blake3(previous + packed).digest()
