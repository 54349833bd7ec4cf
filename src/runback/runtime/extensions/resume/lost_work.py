"""Finds what a resume would lose or damage, before the agent starts.

A step's result may be recorded while its work is still only in memory: in an open transaction, or
in a file that stays open. A resume replays that step, so the work would not be done again.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator

from runback.core.errors import NeedsConsent
from runback.core.log.accesses import Access
from runback.core.log.recording import Recording
from runback.core.replay.resume_plan import resume_plan_of
from runback.core.replay.unfinished import Unfinished
from runback.runtime.extensions.resume.repeated_work import database_stamp, list_some

_ARCHIVE_NAME = re.compile(
    r"\.(zip|tar|t?gz|bz2|xz|lzma|zst|lz4|parquet|arrow|avro|npz|xlsx|wav)$", re.IGNORECASE
)
_ARCHIVE_START = re.compile(
    rb"\x1f\x8b|PK\x03\x04|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|PAR1|.{257}ustar", re.DOTALL
)
_HEADER_BYTES = 512


def require_no_losses(recording: Recording, *, skips_steps: bool = False) -> None:
    """Raises `NeedsConsent` if a resume may lose data.

    `skips_steps` says that the resume starts from a checkpoint.
    """
    resume_plan = resume_plan_of(recording)
    resumed = recording.resumed(resume_plan.at, resume_plan.cleanup)
    unfinished = Unfinished(resumed, resume_plan.fatal)
    losses = [*_lost_rows(unfinished, skips_steps), *_damaged_files(unfinished)]
    if losses:
        run = shlex.quote(recording.id)
        raise NeedsConsent(
            f"Resuming run {recording.id} may lose data: {list_some(losses)}.",
            f"Start a new run, or accept that with: runback resume {run} --yes",
        )


def _lost_rows(unfinished: Unfinished, skips_steps: bool) -> Iterator[str]:
    for write in unfinished.lost_writes:
        what = f"what {unfinished.name_of(write.size)} wrote to {write.path}"
        if unfinished.is_retried(write):
            continue
        if may_be_committed(unfinished, write):
            yield f"{what} may or may not have been committed after the run ended"
        elif skips_steps or not unfinished.can_redo(write):
            yield f"{what} was never committed, and that step cannot run again"


def may_be_committed(unfinished: Unfinished, write: Access) -> bool:
    """Whether the write's transaction outlived the run, and the database has changed since."""
    at_the_end = unfinished.left_open.get(write.id)
    return at_the_end is not None and at_the_end.stamp != database_stamp(write.path)


def _damaged_files(unfinished: Unfinished) -> Iterator[str]:
    for file in unfinished.files_opened_again():
        if _is_archive(file.path):
            yield f"{file.path} was being written, and a file of its format cannot be continued"
    for file in unfinished.files_without_a_handle():
        if file.key != "append" or _is_archive(file.path):
            opener = unfinished.name_of(file.size)
            yield f"{opener} kept {file.path} open, and opening it again may destroy what it holds"


def _is_archive(path: str) -> bool:
    """Whether the file's writer keeps an index, a checksum or a compressor's state in memory."""
    if _ARCHIVE_NAME.search(path):
        return True
    try:
        with open(path, "rb") as file:
            return _ARCHIVE_START.match(file.read(_HEADER_BYTES)) is not None
    except OSError:
        return False
