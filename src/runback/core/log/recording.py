"""One run's journal, read back: what replay, fork and every report work from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container
from typing import Any

import msgspec

from runback.core.codec import Tree, decode, parse
from runback.core.credentials import is_secret_variable
from runback.core.errors import Unavailable
from runback.core.log.diagnostics import Gap
from runback.core.log.entries import (
    ContentPruned,
    Entry,
    RunEnded,
    RunResumed,
    RunStarted,
    Snapshot,
    StepRecord,
    to_datetime,
)
from runback.core.log.nondeterministic import Reading
from runback.core.log.timeline import Timeline
from runback.core.settings import DEFAULTS, Settings
from runback.core.values.hashing import EXPIRED, NOT_CAPTURED, Ref
from runback.core.values.path_mapping import PathMapping

BASE_URL_NAMES = ("_BASE_URL", "_API_BASE", "OPENAI_ENDPOINT")


class Launch(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to run the agent again: a command, or a function and the file that defines it."""

    directory: str
    command: tuple[str, ...] = ()
    function: str | None = None
    file: str | None = None
    hash_seed: str | None = None
    base_urls: dict[str, str] = {}
    credentials: tuple[str, ...] = ()
    """The names, never the values, of the environment variables that held credentials."""
    redacted: tuple[str, ...] = ()
    """Those of them, and any others, whose values were taken out wherever they turned up."""
    policy: str | None = None
    """The settings file, if it was not the nearest `runback.toml`."""
    each: str | None = None
    """The function as `record --each` named it, if it is no `@agent` by itself."""
    is_proxied: bool = False
    """Whether the command is not Python, and was recorded through the proxy."""
    change: str | None = None
    """What a fork changed, as JSON."""
    imported: str | None = None
    """The format of the trace that the run, or the one that it is a fork of, was made from. Such a
    run has no code."""
    is_foreign: bool = False
    """Whether the run, or the one that it is a fork of, came in a bundle: anybody can write one."""
    finds_tools: bool = False
    """Whether the tool calls that a model asks for become steps by themselves. A run that was
    recorded without that replays, forks and resumes without it."""
    has_details: bool = False
    """Whether its steps hold headers, `_meta` and the variables set for a process, and a request to
    an app in the same process is no step. Other runs are compared without these."""
    records_memory: bool = False
    """Whether the OpenAI Agents SDK's sessions and CrewAI's stores are steps in it."""

    def moved(self, path_mapping: PathMapping) -> Launch:
        """With its paths in the copy."""
        move = path_mapping.moved
        return msgspec.structs.replace(
            self,
            directory=move(self.directory),
            command=tuple(map(move, self.command)),
            file=self.file and move(self.file),
            policy=self.policy and move(self.policy),
            change=self.change and move(self.change),
        )

    def distrusted(self) -> Launch:
        """Without what would let a bundle choose a file to load, or a variable to set."""
        return msgspec.structs.replace(
            self,
            is_foreign=True,
            policy=None,
            base_urls={n: url for n, url in self.base_urls.items() if n.endswith(BASE_URL_NAMES)},
            credentials=tuple(filter(is_secret_variable, self.credentials)),
            redacted=tuple(filter(is_secret_variable, self.redacted)),
        )


@functools.lru_cache(maxsize=16)
def _settings(stored: bytes) -> Settings:
    return msgspec.json.decode(stored, type=Settings)


class Recording(msgspec.Struct, frozen=True):
    opening: RunStarted
    entries: tuple[Entry, ...]
    timeline: Timeline
    records: tuple[StepRecord, ...]
    """The steps on the run's path, by number. A fork's begin with those that it shares."""
    read: Callable[[Ref], bytes]
    spooled: Callable[[int], list[bytes]]
    """What a stream that never got its receipt had delivered."""
    stored: Container[bytes]
    """The digests that `read` can serve."""
    length: int
    link: bytes
    parent: Recording | None = None
    pruning: ContentPruned | None = None
    lasting: frozenset[bytes] = frozenset()
    """Once it is pruned: the digests of the values that have not expired."""
    is_foreign: bool = False
    has_files: bool = True
    """False if its snapshots were left out of its bundle."""
    worker_paths: PathMapping | None = None
    """On a cluster's worker: the copy of the agent's code, to which `launch` then leads."""

    @property
    def id(self) -> str:
        return self.opening.run

    @property
    def closing(self) -> RunEnded | None:
        return self.timeline.closing

    @property
    def every_step(self) -> list[StepRecord]:
        """With those that a rollback took off the path, and its own."""
        return [self.timeline.steps[number] for number in sorted(self.timeline.steps)]

    @property
    def workspace(self) -> Snapshot | None:
        """The workspace as it was at the start."""
        is_held = self.has_files and not self.pruning
        return next(iter(self.timeline.snapshots), None) if is_held else None

    def resumed(self, at: int | None = None, optional: tuple[int, ...] = ()) -> Recording:
        """The recording as it will read once the run is resumed."""
        timeline = Timeline((*self.entries, RunResumed(1 << 62, at=at, optional=optional)))
        return msgspec.structs.replace(self, timeline=timeline, records=timeline.path)

    def settings_at(self, time: int) -> Settings:
        if self.parent and time < self.opening.started:
            return self.parent.settings_at(time)
        policy = self.policy_at(time)
        return _settings(self.read(policy)) if policy else DEFAULTS

    def policy_at(self, time: int) -> Ref | None:
        lives = [life for life in self.timeline.resumes if life.started <= time]
        return lives[-1].policy if lives else self.opening.policy

    @property
    def is_complete(self) -> bool:
        return self.closing is not None and self.closing.status in ("ok", "failed")

    @property
    def launch(self) -> Launch:
        if self.pruning:
            return Launch("")
        launch = msgspec.convert(self.value(self.opening.launch), Launch)
        launch = launch.moved(self.worker_paths) if self.worker_paths else launch
        return launch.distrusted() if self.is_foreign else launch

    @property
    def settings(self) -> Settings:
        """Those to run it under again, where there is no file of today's."""
        settings = self.settings_at(1 << 61)
        return settings.distrusted if self.is_foreign else settings

    @property
    def outcome(self) -> dict[str, Tree]:
        return (self.tree_or_none(self.closing.outcome) if self.closing else None) or {}

    @property
    def sources(self) -> dict[str, Tree]:
        return (self.tree(self.closing.sources) if self.closing else None) or {}

    @property
    def gaps(self) -> list[Gap]:
        """What the run did outside any step."""
        return list(dict.fromkeys(msgspec.convert(self.noted("gaps"), list[Gap])))

    @property
    def readings(self) -> list[Reading]:
        """Without those that were taken beyond the position of a later rollback."""
        return [
            reading
            for index, note in enumerate(self.timeline.notes)
            if note.topic == "readings" and not self.pruning
            for reading in map(Reading._make, self.value(note.items))
            if all(
                index >= notes or reading.after < at - 1 or reading.step in kept
                for notes, at, kept in self.timeline.cuts
            )
        ]

    def files(self, verb: str) -> set[str]:
        """The paths in the workspace that the agent `read` or `wrote`, or that are its `code`."""
        return {path for noted, path, _ in self.noted("files") if noted == verb}

    def noted(self, topic: str) -> list[Any]:
        notes = (note for note in self.timeline.notes if note.topic == topic and not self.pruning)
        return [item for note in notes for item in self.value(note.items)]

    def step(self, number: int | None) -> StepRecord | None:
        return self.timeline.steps.get(number or 0)

    def availability(self, ref: Ref) -> str:
        """`present`, `redacted`, `capture_failed`, `not_captured` or `expired`."""
        if self.pruning and ref.state != NOT_CAPTURED and ref.digest not in self.lasting:
            return EXPIRED
        return ref.availability

    def require_content(self) -> None:
        if self.pruning:
            day = to_datetime(self.pruning.time).date()
            raise Unavailable(
                f"The content of run {self.id} has expired: it was pruned on {day}.",
                f"See what is left with: runback show {self.id}",
            )

    def has(self, ref: Ref | None) -> bool:
        """Whether the value can be read. Otherwise reading raises `Unavailable`."""
        return ref is not None and self.availability(ref) not in (NOT_CAPTURED, EXPIRED)

    def tree(self, ref: Ref | None) -> Tree:
        return parse(self.read(ref)) if ref else None

    def tree_or_none(self, ref: Ref | None) -> Tree:
        """For showing, never for comparing: a value that is not available reads as None."""
        return self.tree(ref) if self.has(ref) else None

    def value(self, ref: Ref) -> Any:
        return decode(self.read(ref))

    def has_performed(self, step: StepRecord) -> bool:
        """False for what a fork shares, was served, only simulated, or ran contained."""
        if "contained" in step.facts:
            return False
        is_real = step.origin == "live" or (step.origin == "override" and "settled" in step.facts)
        return is_real and self.owner_of(step.number) == self.id

    def owner_of(self, number: int) -> str:
        """The run in which this step first took place: this one, or the one it was forked from."""
        branch = self.opening.branch
        if self.parent and branch and number < branch.at:
            return self.parent.owner_of(number)
        return self.id
