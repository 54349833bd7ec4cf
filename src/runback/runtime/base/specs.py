"""Says what to do with an agent, as data that can be sent to the process in which the agent runs.

There is one struct for each kind of run. A rerun is any kind that follows an existing recording.
"""

from __future__ import annotations

import os
from typing import Any, TypeAlias, TypeVar

import msgspec
from msgspec.structs import replace

from runback.core.codec import Tree
from runback.core.identity import Authenticated
from runback.core.log.diagnostics import RunDiagnostics
from runback.core.log.rollbacks import RollbackRequest
from runback.core.replay.changes import Change
from runback.core.values.path_mapping import PathMapping
from runback.runtime.base.labels import checked_id
from runback.store.leases import Lease


class _Spec(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind"):
    store: str
    """The store's path or URL, without a password."""
    relay: str | None = None
    """The socket at which the launcher shares its connections to the store."""
    command: tuple[str, ...] = ()
    """The command that the user gave. A rerun without one uses the recorded command."""


class RecordSpec(_Spec, frozen=True, kw_only=True, tag="record"):
    run: str = ""
    """The id of the new run. It is empty for a server, which makes a run for each request."""
    name: str = ""
    tags: dict[str, str] = {}
    identity: str | None = None
    group: str | None = None
    workspace: str | None = None
    policy: str | None = None
    """The settings file, if it is not the nearest `runback.toml`."""
    each: str | None = None
    """A `module:function`. Each call of that function is a run, instead of the whole process."""
    owner: str | None = None
    """The process that renews the run's lease, if that is not the agent's process."""
    token: str = ""
    """The token of the owner's lease. Without an owner, the prefix of the new leases' tokens."""


class _RerunSpec(_Spec, frozen=True, kw_only=True):
    source: str
    """The id of the recorded run."""
    directory: str = "."
    """The user's working directory, from which the modules that they name are imported."""
    private_folder: str | None = None
    """A temporary folder that receives the rerun's writes."""
    path_mapping: PathMapping | None = None
    """The workspace and its scratch copy, if the rerun works in a copy."""
    worker_paths: PathMapping | None = None
    """The user's folder and the copy of it that runs: a cluster worker's, or an earlier commit."""
    is_base: bool = False
    """Whether that copy is of an earlier commit. The launcher then stays in the user's folder."""
    watched: tuple[str, ...] | None = None
    """If given, the rerun reports which of these functions it runs, each named as `file:name`."""
    data_files: tuple[str, ...] = ()
    """The full paths of a change's files that are not Python, such as a prompt. A scratch copy gets
    them as they are now, and a rerun that is `watched` reports which of them it opens."""


class _LeasedRerunSpec(_RerunSpec, frozen=True, kw_only=True):
    owner: str | None = None
    """The process that renews the run's lease, if that is not the agent's process."""
    token: str = ""
    """The token of the owner's lease."""


class ReplaySpec(_RerunSpec, frozen=True, kw_only=True, tag="replay"):
    compare_live: bool = False
    """Whether each read also runs for real, to be compared with its recorded result."""
    break_at: int | None = None
    """The step before which the debugger opens."""


class ForkSpec(_LeasedRerunSpec, frozen=True, kw_only=True, tag="fork"):
    run: str
    """The id of the fork."""
    change: Change
    tags: dict[str, str] = {}
    from_checkpoint: bool = False
    model_interval: float = 0.0
    """The least number of seconds between two live model calls."""
    has_first_turn: bool = False
    """Whether the command holds the user's first turn of an imported conversation."""
    park_before: int = 0
    """If set, the process stores no run, and is to park at this step at the latest."""


class ResumeSpec(_LeasedRerunSpec, frozen=True, kw_only=True, tag="resume"):
    resume_count: int = 0
    """How often the run has been resumed before."""
    has_consent: bool = False
    """Whether the user has passed `yes=True`."""
    from_checkpoint: bool = False
    authenticated: Authenticated | None = None
    """Who resumes the run, if that is not the user of the agent's own process."""

    @property
    def run(self) -> str:
        """The id of the run to write, which is the recorded run itself."""
        return self.source


class RollbackSpec(_LeasedRerunSpec, frozen=True, kw_only=True, tag="rollback"):
    request: RollbackRequest


RerunSpec: TypeAlias = ReplaySpec | ForkSpec | ResumeSpec | RollbackSpec
RunSpec: TypeAlias = RecordSpec | RerunSpec
ExperimentSpec: TypeAlias = ReplaySpec | ForkSpec
"""What an experiment's executor can run."""

LeasedSpec = TypeVar("LeasedSpec", bound=RecordSpec | ForkSpec | ResumeSpec | RollbackSpec)


def with_lease(spec: LeasedSpec, lease: Lease) -> LeasedSpec:
    """Returns the spec for an agent whose lease this process holds and renews."""
    return replace(spec, owner=lease.claim.owner, token=lease.token)


def working_directory(spec: RerunSpec) -> str:
    """Returns the folder in which a command that the user gave is started."""
    if spec.is_base and spec.worker_paths:
        return spec.worker_paths.moved(os.getcwd())
    return os.getcwd()


def is_offline_replay(spec: RunSpec) -> bool:
    """Whether the run must not reach the network."""
    return isinstance(spec, ReplaySpec) and not spec.compare_live


def sends_nothing(spec: RunSpec) -> bool:
    """Whether the run makes no real request, so that placeholders will do for its credentials."""
    if isinstance(spec, ForkSpec) and spec.change.fault:
        return not spec.change.fault.asks_model
    return is_offline_replay(spec)


class RunReport(msgspec.Struct):
    """How one execution of an agent ended."""

    diagnostics: RunDiagnostics = msgspec.field(default_factory=RunDiagnostics)
    outcome: dict[str, Tree] = {}
    sources: dict[str, Any] = {}
    died: int | None = None
    """The exit status of a process that was killed before it could report."""


def new_id(given: str | None = None) -> str:
    """Returns a random run id, or the given id if it is valid."""
    if given is None:
        return os.urandom(6).hex()
    return checked_id(given)
