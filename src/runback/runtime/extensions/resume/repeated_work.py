"""Finds what a resume would do a second time, before the agent starts.

A resume runs the agent's code between steps again. It skips the writes to files and to SQLite that
the run is known to have made. So the risks are connections and processes outside any step, and
writes that may or may not have been made.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator

from runback.core.errors import NeedsConsent
from runback.core.log.accesses import Access
from runback.core.log.recording import Recording
from runback.core.replay.access_matcher import RecordedAccesses
from runback.core.replay.resume_plan import open_steps, resume_plan_of
from runback.runtime.base.clock import now

_UNRELIABLE_STAMP = "?"
_CLOCK_TICK_NS = 10_000_000
_MAX_NAMED = 3
_JOURNAL_HEADER_BYTES = 28
_LOG_OR_CACHE = re.compile(
    r"\.log(\.\d+)?$|[/\\](\.?caches?|__pycache__|logs?)[/\\]", re.IGNORECASE
)
_WRITE_GAP = re.compile(
    r"(.*) was (written|removed|renamed|cut short|opened as a database) outside any step"
)


def stamp(path: str) -> str:
    """Returns a text that changes whenever the file does, and is empty if there is no file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


def database_stamp(path: str) -> str:
    """Like `stamp`, but it also covers SQLite's write-ahead log.

    The database's file is never opened, because closing it would drop the process's locks on it.
    """
    log = stamp(f"{path}-wal")
    is_log_empty = not log or log.split()[1] == "0"
    return stamp(path) if is_log_empty else f"{stamp(path)} {log}"


def stamp_before_commit(path: str) -> str:
    """File times are coarse, so a commit may not show in a database that has only just changed."""
    found = database_stamp(path)
    if found:
        modified_ns = int(found.split()[-1])
        if now() * 1000 - modified_ns < _CLOCK_TICK_NS:
            return _UNRELIABLE_STAMP
    return found


def is_log_or_cache(path: str) -> bool:
    return _LOG_OR_CACHE.search(f"/{path}") is not None


def require_no_repeats(recording: Recording) -> None:
    """Raises `NeedsConsent` if a resume may repeat something that the run did outside a step."""
    if recording.launch.is_proxied:
        return
    repeats = list(_repeats(recording))
    if not repeats:
        return
    named = list_some(repeats)
    raise NeedsConsent(
        f"Resuming run {recording.id} may repeat what it did outside any step: {named}.",
        f"If that is safe, run: runback resume {shlex.quote(recording.id)} --yes",
    )


def list_some(problems: list[str]) -> str:
    distinct = list(dict.fromkeys(problems))
    named = "; ".join(distinct[:_MAX_NAMED])
    if len(distinct) > _MAX_NAMED:
        named += f"; and {len(distinct) - _MAX_NAMED} more"
    return named


def _repeats(recording: Recording) -> Iterator[str]:
    for gap in recording.gaps:
        if gap.kind in ("network", "process"):
            yield _with_line(gap.path, gap.reason.removesuffix(" outside any step"))
    resume_plan = resume_plan_of(recording)
    resumed = recording.resumed(resume_plan.at, resume_plan.cleanup)
    accesses = RecordedAccesses(resumed)
    for access in accesses.of("commit"):
        if _has_unknown_outcome(access) and not is_log_or_cache(access.path):
            yield _with_line(
                access.line, f"a commit to {access.path} that may or may not have been made"
            )
    for access in accesses.of("unsynced", "unnoted"):
        is_unknown = accesses.is_trailing(access) and not accesses.is_lost(access)
        if is_unknown and not is_log_or_cache(access.path):
            yield _with_line(access.line, f"more writes to {access.path} than can be followed")
    for access in accesses.of("unseen"):
        if not is_log_or_cache(access.path):
            yield _with_line(access.line, f"its writes to {access.path}")
    ends_in_a_step = open_steps(resumed) or resume_plan.fatal
    if not accesses.all and not ends_in_a_step:
        yield from _writes_without_position(recording)


def _has_unknown_outcome(commit: Access) -> bool:
    """A commit that returned has cancelled its note, so this commit was interrupted."""
    return commit.stamp != database_stamp(commit.path) and not _has_hot_journal(commit.path)


def _has_hot_journal(database: str) -> bool:
    """Whether SQLite is going to roll the last transaction back.

    A finished commit removes SQLite's rollback journal, empties it, or clears its header.
    """
    try:
        with open(f"{database}-journal", "rb") as journal:
            return any(journal.read(_JOURNAL_HEADER_BYTES))
    except OSError:
        return False


def _writes_without_position(recording: Recording) -> Iterator[str]:
    for path, line in reported_writes(recording):
        if not is_log_or_cache(path):
            yield _with_line(line, f"any write to {path} that followed its last step")


def reported_writes(recording: Recording) -> Iterator[tuple[str, str | None]]:
    """Yields the path and the source line of each write that a gap reports.

    That is all that a recording of an earlier version says about a write.
    """
    for gap in recording.gaps:
        found = _WRITE_GAP.fullmatch(gap.reason)
        if found is None:
            continue
        # A version that discovers tools also notes each statement, so opening alone wrote nothing.
        if found[2] != "opened as a database" or not recording.launch.finds_tools:
            yield found[1], gap.path


def _with_line(line: str | None, what: str) -> str:
    return f"{what} ({line})" if line else what
