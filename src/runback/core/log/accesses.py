"""The notes of what a run did to files and SQLite databases outside any step.

Code outside steps runs again in a resume. So a recording notes each such access, and
`replay.access_matcher` pairs the resumed agent's accesses with those notes.
"""

from __future__ import annotations

from typing import Any

import msgspec

from runback.core.log.recording import Recording

TOPIC = "accesses"
ABSENT = -1
"""The size of a file that does not exist."""

FILE_WRITES = ("write", "append", "update", "remove", "rename", "mkdir", "change")
WRITES = (*FILE_WRITES, "statement")


class Access(msgspec.Struct, frozen=True, array_like=True):
    """One access. Besides those in `WRITES`, `verb` is one of:

    - `read`, `query`: what a file held, or what a query returned.
    - `database`: the state of a database when the run first used it.
    - `row`: a row that the statement with the id `size` returned.
    - `saved`: the text of a small file that the run had read and was about to replace.
    - `changed`: a step is about to change a file that the run had read.
    - `size before`, `size after`: the size of a file that is held open, around a step.
    - `kept`, `closed`: a file stays open across steps, or no longer. `size` is the step that opened
      it, if one did.
    - `uncommitted`: the step `size` has ended with writes in an open transaction.
    - `rolled back`, `left open`: the ids of such notes whose transaction the step `size` rolled
      back, or the run's end found open.
    - `temporary`: a temporary folder was made.
    - `commit`, `committed`: a transaction is about to be committed, or the ids of its statements.
    - `unsynced`, `unnoted`: until the next step, notes are no longer synced, or no longer taken.
    - `unseen`: a file was opened in such a way that its writes cannot be seen.
    - `void`: the ids of notes that no longer count.
    """

    verb: str
    path: str = ""
    key: str = ""
    """Distinguishes accesses to one path. For a statement it is a hash of the SQL."""
    stamp: str = ""
    """The file's identity, size and modification time just before the access."""
    size: int = ABSENT
    digest: str = ""
    value: Any = None
    id: int = 0
    after: int = 0
    """The latest step that had begun."""
    task: str = ""
    line: str | None = None
    is_leaving: bool = False
    """Whether the run had been stopped, or was handling a signal or an error."""


def accesses_of(recording: Recording) -> list[Access]:
    """Returns the run's accesses, without those that are void or were rolled back."""
    found: list[Access] = []
    timeline = recording.timeline
    for index, note in enumerate(timeline.notes):
        if note.topic != TOPIC or recording.pruning:
            continue
        positions = [cut.at for cut in timeline.cuts if index < cut.older_notes]
        for access in msgspec.convert(recording.value(note.items), list[Access]):
            is_cut = any(access.after >= at for at in positions)
            if not is_cut or access.verb in ("committed", "left open", "void"):
                found.append(access)
    void = {id for access in found if access.verb == "void" for id in access.value}
    return [access for access in found if access.id not in void]
