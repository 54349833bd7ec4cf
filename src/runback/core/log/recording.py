"""One run's journal, read back. Replays, forks and reports all work from a `Recording`."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Container
from typing import Any

import msgspec

from runback.core.codec import Tree, decode, parse
from runback.core.credentials import is_secret_variable
from runback.core.errors import Unavailable
from runback.core.log.diagnostics import Gap
from runback.core.log.entries import (
    END_OF_TIME,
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
from runback.core.values.delta import Piece
from runback.core.values.hashing import EXPIRED, NOT_CAPTURED, Ref
from runback.core.values.path_mapping import PathMapping

_ADDRESS_VARIABLE = re.compile(
    r".*(_BASE_URL|_API_BASE|OPENAI_ENDPOINT)"
    r"|OLLAMA_HOST|AWS_ENDPOINT_URL(_\w+)?|AWS_(DEFAULT_)?REGION"
)
CAPTURE_VERSION = 1
"""The `Launch.capture_version` of a new recording."""
ACCEPTED = "gate_accepted"
"""The tag of a run that a gate has rewritten. Its value is the day."""


def is_address_variable(name: str) -> bool:
    """Whether an environment variable tells an SDK where its service is."""
    return _ADDRESS_VARIABLE.fullmatch(name) is not None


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
    """The names of all variables whose values were redacted wherever they appeared."""
    policy: str | None = None
    """The settings file, if it was not the nearest `runback.toml`."""
    each: str | None = None
    """The function as `record --each` named it, if it is not decorated with `@agent`."""
    is_proxied: bool = False
    """Whether the command is not Python, and was recorded through the proxy."""
    change: str | None = None
    """What a fork changed, as JSON."""
    imported: str | None = None
    """The format of the trace that the run, or the run that it was forked from, was imported from.
    Such a run has no code."""
    is_foreign: bool = False
    """Whether the run or its parent came from a bundle, which anybody can have written."""
    finds_tools: bool = False
    """Whether tools are discovered from the calls that a model asks for. A replay, fork or resume
    does as the recording did."""
    has_details: bool = False
    """Whether steps hold headers, `_meta` and the variables set for a process, and requests to an
    app in the same process are left out. Runs without this flag are compared without those."""
    records_memory: bool = False
    """Whether the OpenAI Agents SDK's sessions and CrewAI's stores are recorded as steps."""
    capture_version: int = 0
    """Says which calls are steps, and in which form. Reruns do as the recording did."""

    def moved(self, path_mapping: PathMapping) -> Launch:
        """Returns the launch with its paths mapped into a copy of the code."""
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
        """Removes whatever would let a bundle choose a file to load or a variable to set."""
        return msgspec.structs.replace(
            self,
            is_foreign=True,
            policy=None,
            base_urls={
                name: url for name, url in self.base_urls.items() if is_address_variable(name)
            },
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
    """The steps that still count, in order. A fork's begin with those shared with its parent."""
    read: Callable[[Ref], bytes]
    spooled: Callable[[int], list[bytes]]
    """Returns the chunks that a stream had delivered, if its end was never recorded."""
    stored: Container[bytes]
    """The digests that `read` can return."""
    length: int
    link: bytes
    parent: Recording | None = None
    pruning: ContentPruned | None = None
    lasting: frozenset[bytes] = frozenset()
    """If the run was pruned: the digests of the values that have not expired."""
    is_foreign: bool = False
    has_files: bool = True
    """False if the run's snapshots were left out of its bundle."""
    worker_paths: PathMapping | None = None
    """On a cluster's worker: maps the paths in `launch` to its copy of the agent's code."""
    own_launch: Launch | None = None
    """For an imported run that the user's agent plays: how that agent was started."""
    delta_from: Callable[[bytes, Ref], list[Piece] | None] = lambda base, ref: None
    """Returns a value's pieces, if it is stored as a delta against the value with this digest.
    Unlike `read`, it leaves it to the caller to check the result against the hash."""

    @property
    def id(self) -> str:
        return self.opening.run

    @property
    def closing(self) -> RunEnded | None:
        return self.timeline.closing

    @property
    def every_step(self) -> list[StepRecord]:
        """All steps, including those that were rolled back and the undo steps of rollbacks."""
        return [self.timeline.steps[number] for number in sorted(self.timeline.steps)]

    @property
    def workspace(self) -> Snapshot | None:
        """The workspace as it was at the start."""
        if self.pruning or not self.has_files or not self.timeline.snapshots:
            return None
        return self.timeline.snapshots[0]

    def resumed(self, at: int | None = None, optional: tuple[int, ...] = ()) -> Recording:
        """Returns the recording as it will be once the run is resumed."""
        timeline = Timeline((*self.entries, RunResumed(END_OF_TIME, at=at, optional=optional)))
        return msgspec.structs.replace(self, timeline=timeline, records=timeline.path)

    def settings_at(self, time: int) -> Settings:
        if self.parent and time < self.opening.started:
            return self.parent.settings_at(time)
        policy = self.policy_at(time)
        return _settings(self.read(policy)) if policy else DEFAULTS

    def policy_at(self, time: int) -> Ref | None:
        resumes = [resume for resume in self.timeline.resumes if resume.started <= time]
        return resumes[-1].policy if resumes else self.opening.policy

    @property
    def is_complete(self) -> bool:
        return self.closing is not None and self.closing.status in ("ok", "failed")

    @property
    def is_accepted(self) -> bool:
        """Whether the run was a fork, and has taken the place of its parent in a bundle."""
        return self.parent is None and ACCEPTED in self.opening.tags

    @property
    def launch(self) -> Launch:
        if self.pruning:
            return Launch("")
        if self.own_launch:
            return self.own_launch
        launch = msgspec.convert(self.value(self.opening.launch), Launch)
        if self.worker_paths:
            launch = launch.moved(self.worker_paths)
        return launch.distrusted() if self.is_foreign else launch

    @property
    def settings(self) -> Settings:
        """The run's latest settings, which a rerun uses if there is no current settings file."""
        settings = self.settings_at(END_OF_TIME - 1)
        return settings.distrusted if self.is_foreign else settings

    @property
    def outcome(self) -> dict[str, Tree]:
        if self.closing is None:
            return {}
        return self.tree_or_none(self.closing.outcome) or {}

    @property
    def sources(self) -> dict[str, Tree]:
        if self.closing is None:
            return {}
        return self.tree(self.closing.sources) or {}

    @property
    def gaps(self) -> list[Gap]:
        """What the run did outside any step."""
        return list(dict.fromkeys(msgspec.convert(self.noted("gaps"), list[Gap])))

    @property
    def readings(self) -> list[Reading]:
        """The recorded clock and random values, without those that a rollback discarded."""
        readings = []
        for index, note in enumerate(self.timeline.notes):
            if note.topic != "readings" or self.pruning:
                continue
            later_cuts = [cut for cut in self.timeline.cuts if index < cut.older_notes]
            for reading in map(Reading._make, self.value(note.items)):
                if all(
                    reading.after < cut.at - 1 or reading.step in cut.kept for cut in later_cuts
                ):
                    readings.append(reading)
        return readings

    def files(self, verb: str) -> set[str]:
        """Returns the workspace paths that the agent `read` or `wrote`, or that are its `code`."""
        return {path for noted, path, _ in self.noted("files") if noted == verb}

    def noted(self, topic: str) -> list[Any]:
        """Returns the items of all notes with this topic."""
        if self.pruning:
            return []
        notes = (note for note in self.timeline.notes if note.topic == topic)
        return [item for note in notes for item in self.value(note.items)]

    def step(self, number: int | None) -> StepRecord | None:
        return self.timeline.steps.get(number or 0)

    def availability(self, ref: Ref) -> str:
        """Returns `present`, `redacted`, `capture_failed`, `not_captured` or `expired`."""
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
        if ref is None or ref.state in (NOT_CAPTURED, EXPIRED):
            return False
        return self.pruning is None or ref.digest in self.lasting

    def tree(self, ref: Ref | None) -> Tree:
        return parse(self.read(ref)) if ref else None

    def tree_or_none(self, ref: Ref | None) -> Tree:
        """Returns None for a value that is not available. Use it to show, never to compare."""
        return self.tree(ref) if self.has(ref) else None

    def value(self, ref: Ref) -> Any:
        return decode(self.read(ref))

    def has_performed(self, step: StepRecord) -> bool:
        """Whether this run really ran the step: not shared, replayed, simulated or contained."""
        if "contained" in step.facts:
            return False
        is_real = step.origin == "live" or (step.origin == "override" and "settled" in step.facts)
        return is_real and self.owner_of(step.number) == self.id

    def owner_of(self, number: int) -> str:
        """Returns the id of the run that first took this step: this run, or an ancestor."""
        branch = self.opening.branch
        if self.parent and branch and number < branch.at:
            return self.parent.owner_of(number)
        return self.id
