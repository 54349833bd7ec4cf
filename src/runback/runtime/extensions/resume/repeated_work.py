"""Finds what a resume would do a second time, before the agent starts.

Writes to files and to SQLite are left out of a resume where the run is known to have made them.
That leaves connections and processes outside any step, and writes of which it is not known.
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

_UNSURE = "?"
_CLOCK_TICK_NS = 10_000_000
_MAX_NAMED = 3
_JOURNAL_HEADER = 28
_LOG_OR_CACHE = re.compile(
    r"\.log(\.\d+)?$|[/\\](\.?caches?|__pycache__|logs?)[/\\]", re.IGNORECASE
)
_WRITE_GAP = re.compile(
    r"(.*) was (written|removed|renamed|cut short|opened as a database) outside any step"
)


def stamp(path: str) -> str:
    """Changes whenever the file does. It is empty for a file that does not exist."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


def database_stamp(path: str) -> str:
    """A database's file is never opened, since closing it would drop the process's locks on it."""
    log = stamp(f"{path}-wal")
    is_log_empty = not log or log.split()[1] == "0"
    return stamp(path) if is_log_empty else f"{stamp(path)} {log}"


def stamp_before_commit(path: str) -> str:
    """File times are coarse, so a commit may not show in a database that has only just changed."""
    found = database_stamp(path)
    is_recent = found and now() * 1000 - int(found.split()[-1]) < _CLOCK_TICK_NS
    return _UNSURE if is_recent else found


def is_log_or_cache(path: str) -> bool:
    return _LOG_OR_CACHE.search(f"/{path}") is not None


def require_no_repeats(recording: Recording) -> None:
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
            yield _at(gap.path, gap.reason.removesuffix(" outside any step"))
    resume_plan = resume_plan_of(recording)
    resumed = recording.resumed(resume_plan.at, resume_plan.cleanup)
    earlier = RecordedAccesses(resumed)
    for access in earlier.of("commit"):
        if _is_in_doubt(access) and not is_log_or_cache(access.path):
            yield _at(access.line, f"a commit to {access.path} that may or may not have been made")
    for access in earlier.of("unsynced", "unnoted"):
        is_unknown = earlier.is_trailing(access) and not earlier.is_lost(access)
        if is_unknown and not is_log_or_cache(access.path):
            yield _at(access.line, f"more writes to {access.path} than can be followed")
    for access in earlier.of("unseen"):
        if not is_log_or_cache(access.path):
            yield _at(access.line, f"its writes to {access.path}")
    ends_in_a_step = open_steps(resumed) or resume_plan.fatal
    if not earlier.all and not ends_in_a_step:
        yield from _unplaced_writes(recording)


def _is_in_doubt(commit: Access) -> bool:
    """A commit that returned has voided its note. This one was under way when the run died."""
    return commit.stamp != database_stamp(commit.path) and not _has_hot_journal(commit.path)


def _has_hot_journal(database: str) -> bool:
    """Whether SQLite is going to roll the last transaction back. Ending a commit removes the
    journal, empties it, or clears its header."""
    try:
        with open(f"{database}-journal", "rb") as journal:
            return any(journal.read(_JOURNAL_HEADER))
    except OSError:
        return False


def _unplaced_writes(recording: Recording) -> Iterator[str]:
    for path, line in reported_writes(recording):
        if not is_log_or_cache(path):
            yield _at(line, f"any write to {path} that followed its last step")


def reported_writes(recording: Recording) -> Iterator[tuple[str, str | None]]:
    """The path and line of each. Recordings of earlier versions say no more, and not when."""
    for gap in recording.gaps:
        if found := _WRITE_GAP.fullmatch(gap.reason):
            yield found[1], gap.path


def _at(line: str | None, what: str) -> str:
    return f"{what} ({line})" if line else what
