"""The entries of a run's journal: its start, its steps, its end and a few more, in one hash chain.

Entries hold no content, only `Ref`s to it. So content can be removed, and the chain still verifies.
Entries are stored as arrays: a field with a default may be added at the end, but no field may move.
Times are microseconds since 1970, and no two times in a run are equal.
"""

from __future__ import annotations

import datetime as dt
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import msgspec
from blake3 import blake3
from msgspec.structs import astuple

from runback.core.identity import Authenticated
from runback.core.log.vocabulary import REPLACED_ORIGINS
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
END_OF_TIME = 1 << 62
"""Larger than any timestamp or step number."""


def to_datetime(microseconds: int) -> dt.datetime:
    """Converts a timestamp to a datetime. It is clamped, because a bundle may state any time."""
    return _EPOCH + dt.timedelta(microseconds=min(max(microseconds, 0), LAST_TIMESTAMP))


class _Entry(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    def refs(self) -> tuple[Ref | None, ...]:
        """Returns the stored values that the entry refers to."""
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
    """The run's settings, if they came from a file."""

    def refs(self) -> tuple[Ref | None, ...]:
        return self.launch, self.conditions, self.input, self.policy


class StepRecord(_Entry, frozen=True, tag=1):
    """A step as it was when written. A later record with the same number replaces it."""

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
    """The step that this step is inside, or 0."""
    task: str = ""
    """The label of the thread or asyncio task that took the step. The main task's is empty."""
    facts: Facts = {}
    has_waited: bool = False
    """Whether the step let other asyncio tasks run before it returned."""
    origin: Origin = "live"
    error: Ref | None = None
    """What the step raised. A stream that failed halfway has an output too."""
    printed: Ref | None = None
    edits: Ref | None = None
    """The arguments that the step changed in place, as it left them."""
    asked: Ref | None = None
    """The agent's own input, if a fork or a person changed it before it was sent."""
    version: str | None = None
    retry_of: int | None = None
    schema: Ref | None = None
    files: tuple[bytes, bytes] | None = None
    """The workspace's snapshots from just before and just after the step."""
    checkpoint: str | None = None
    """The name of the checkpoint that a rule took just before the step."""
    undoes: tuple[int, ...] = ()
    """For an `undo` step: the effects that it undoes."""
    is_void: bool = False
    """Whether a resumed run replaced this step with a new one, so that it no longer matches."""

    @property
    def ended(self) -> int | None:
        return None if self.elapsed is None else self.started + self.elapsed

    @property
    def request(self) -> Ref:
        """The input as the agent gave it, which is what a replay has to match."""
        return self.asked or self.input

    @property
    def result_refs(self) -> dict[str, Ref]:
        """The step's `output` and `error`, whichever it has."""
        refs = {"output": self.output, "error": self.error}
        return {name: ref for name, ref in refs.items() if ref}

    @property
    def is_replaced(self) -> bool:
        """Whether its result came from a fork's change or a person, and not from its own code."""
        return self.origin in REPLACED_ORIGINS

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
    """A list of items that are not steps, under a topic such as `readings`, `gaps` or `files`."""

    topic: str
    items: Ref

    def refs(self) -> tuple[Ref | None, ...]:
        return (self.items,)


class RunResumed(_Entry, frozen=True, tag=4):
    """The run continues. An earlier `RunEnded` no longer holds, and a rollback takes effect."""

    started: int
    conditions: Ref | None = None
    policy: Ref | None = None
    at: int | None = None
    """The first step of an attempt that starts again, as if the run had been rolled back there."""
    optional: tuple[int, ...] = ()
    """The cleanup steps at the end of the previous execution. The agent need not repeat them."""
    authenticated: Authenticated | None = None
    """Who resumed the run. None if an earlier version stored this."""

    def refs(self) -> tuple[Ref | None, ...]:
        return self.conditions, self.policy


class RollbackMarker(_Entry, frozen=True, tag=5):
    """A rollback to just before step `at`. It is written when it begins, and again when it ends."""

    at: int
    time: int
    left: tuple[int, ...] | None = None
    """The effects that could not be undone. It is None while the rollback is in progress."""
    has_files_left: bool = False
    """Whether some files could not be restored."""

    @property
    def is_clean(self) -> bool:
        return self.left == () and not self.has_files_left


class Snapshot(_Entry, frozen=True, tag=6):
    """A snapshot of the workspace that does not belong to a step.

    Its `purpose` says when it was taken: at the run's `start` or `end`, when the run was `resumed`,
    before a restore (`saved`), after one (`restored`), or before a resumed agent ran (`found`).
    """

    purpose: str
    time: int
    root: bytes
    digest: bytes
    commit: str | None = None


class ContentPruned(_Entry, frozen=True, tag=7):
    """The run's content was removed. Only further entries of this type can follow."""

    time: int
    stage: int
    """An index into `retention.STAGES`."""
    values: tuple[Ref, ...] = ()
    snapshots: tuple[bytes, ...] = ()
    """`values` and `snapshots` are what the run keeps: what never expires, and what forks need."""
    former: tuple[tuple[int, bytes], ...] = ()
    """If the entries were rewritten: the chain's former length and link at each fork and at the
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
_STEP_TAG = StepRecord.__struct_config__.tag
_FIRST_RARE = StepRecord.__struct_fields__.index("origin")
"""From this field on, most step records have only default values."""
_RARE_DEFAULTS = StepRecord.__struct_defaults__[_FIRST_RARE - len(StepRecord.__struct_fields__) :]
_COMMON_REFS = tuple(map(StepRecord.__struct_fields__.index, ("input", "output")))


def pack_entry(entry: Entry) -> bytes:
    """Encodes an entry. A usual step record and its `Ref`s are stored without trailing defaults."""
    if type(entry) is not StepRecord:
        return _pack(entry)
    fields = astuple(entry)
    if fields[_FIRST_RARE:] != _RARE_DEFAULTS:
        return _pack(entry)
    common = list(fields[:_FIRST_RARE])
    for index in _COMMON_REFS:
        ref = common[index]
        if ref and not ref.unserializable and not ref.state:
            common[index] = ref.digest, ref.size
    return _pack((_STEP_TAG, *common))


E = TypeVar("E", bound=_Entry)


def with_refs(entry: E, change: Callable[[Ref], Ref]) -> E:
    """Returns the entry with `change` applied to each field that is a `Ref`."""
    fields = msgspec.structs.asdict(entry)
    changed = {name: change(value) for name, value in fields.items() if type(value) is Ref}
    return msgspec.structs.replace(entry, **changed)


def link_after(previous: bytes, packed: bytes) -> bytes:
    """Returns the hash chain's next link."""
    return blake3(previous + packed).digest()
