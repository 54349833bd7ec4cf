"""What to do with an agent, as data that can be handed to the process in which it runs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from runback.core.codec import Tree
from runback.core.errors import Error
from runback.core.log.diagnostics import RunDiagnostics
from runback.core.log.rollbacks import RollbackRequest
from runback.core.replay.changes import Change
from runback.core.values.path_mapping import PathMapping
from runback.store.leases import Lease

_MAX_ID = 200


class Job(msgspec.Struct, frozen=True, kw_only=True):
    """Records, unless it has a `source`. Then it replays that run; or forks it, with a `change`;
    or resumes it, with `lives`; or rolls it back, with a `wish`."""

    store: str
    """Its place, which holds no password."""
    relay: str | None = None
    """The socket at which the launcher lends its connections to that store."""
    run: str = ""
    """The id of the run to write. A replay writes none."""
    name: str = ""
    tags: dict[str, str] = {}
    identity: str | None = None
    group: str | None = None
    source: str | None = None
    change: Change | None = None
    lives: int | None = None
    """How often the run has been resumed before."""
    has_consent: bool = False
    """Whether it is resumed with `--yes`."""
    wish: RollbackRequest | None = None
    from_checkpoint: bool = False
    is_live: bool = False
    """For a replay: whether reads are also asked of today's world."""
    pace: float = 0.0
    workspace: str | None = None
    path_mapping: PathMapping | None = None
    private: str | None = None
    """For a rerun: a folder of its own, for what it writes. It is removed afterwards."""
    worker_paths: PathMapping | None = None
    """On a cluster's worker: the user's folder, and the copy of it that stands in here."""
    command: tuple[str, ...] = ()
    directory: str = "."
    """Where the user stands, and so where the modules that they name are looked for."""
    owner: str | None = None
    """The process that keeps the lease up, if it is not the agent's."""
    token: str = ""
    """That lease's token. Otherwise, how the tokens of the job's runs start."""
    policy: str | None = None
    each: str | None = None
    """The `module:function` of which each call is a run, instead of the whole process."""

    @property
    def is_replay(self) -> bool:
        """Whether nothing is to be sent to the world."""
        return bool(self.source) and not (
            self.change or self.wish or self.is_live or self.lives is not None
        )

    def under(self, lease: Lease) -> Job:
        return replace(self, owner=lease.claim.owner, token=lease.token)


class RunReport(msgspec.Struct):
    """What came of a job."""

    diagnostics: RunDiagnostics = msgspec.field(default_factory=RunDiagnostics)
    outcome: dict[str, Tree] = {}
    sources: dict[str, Any] = {}
    died: int | None = None
    """The exit status of a process that was killed before it could report."""


def new_id(given: str | None = None) -> str:
    if given is None:
        return os.urandom(6).hex()
    is_text = isinstance(given, str) and given.isprintable() and 0 < len(given) <= _MAX_ID
    if not is_text or given != given.strip() or given.startswith("-") or given.lower() == "last":
        raise Error(
            f"{given!r} cannot be a run's id.",
            f"Use up to {_MAX_ID} printable characters, not starting with '-', and not 'last'.",
        )
    return given


def checked_identity(identity: str | None) -> str | None:
    if identity is not None and not (isinstance(identity, str) and identity.isprintable()):
        raise Error(f"`identity` must be a line of text, not {identity!r}.")
    return identity


def checked_group(group: str | None) -> str | None:
    is_text = isinstance(group, str) and group.isprintable() and 0 < len(group.strip()) <= _MAX_ID
    if group is not None and not is_text:
        raise Error(f"{group!r} cannot be a group's name.", f"Use up to {_MAX_ID} characters.")
    return group


def checked_tags(tags: Mapping[str, Any] | None) -> dict[str, str]:
    checked = {}
    for name, value in (tags or {}).items():
        is_simple = isinstance(name, str) and isinstance(value, str | int | float)
        if not (is_simple and name and f"{name}{value}".isprintable()):
            raise Error(f"The tag {name!r} needs a name and a value that are lines of text.")
        checked[name] = str(value)
    return checked
