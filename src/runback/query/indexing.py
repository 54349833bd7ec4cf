"""Brings the search index up to date, and finds runs in it.

Nothing is indexed while a step is recorded. A run is marked as stale when it starts or is leased,
and whoever next needs the index reads the stale runs. If the store cannot be written, what was read
is used for that one query.

A run's text is its passages as words, each passage after a marker with its step's number. Other
markers name the tools and models that the run called. No word can equal a marker, so a phrase
cannot reach across two passages.
"""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING

from runback.core.errors import Error, Unavailable
from runback.query import formatting
from runback.query.words import MAX_SEARCH_WORDS, digest_of, holds, parts_of, words_of
from runback.store import Store, search
from runback.store.database import Damaged, Statement
from runback.store.reader import load
from runback.store.search import IndexedRun, Summary
from runback.store.sql import RunRow

if TYPE_CHECKING:
    from runback.core.log.recording import Recording

_STEP, _MARKER = "§", "¶"
_UNREADABLE = f"{_MARKER}unreadable"
_SPLIT = f"{_MARKER}split"
"""Marks each text of a run that has several."""
_WORDS_PER_PIECE = 2500
_LONGEST_TEXT = 200_000
"""In characters. PostgreSQL indexes at most a megabyte of different words in one value."""
_CHARACTERS_PER_WRITE, _RUNS_PER_WRITE = 300_000, 200
"""SQLite has one writer at a time, so a larger write would hold up the steps of other runs."""
_LONGEST_SUMMARY, _READ_FOR_A_SUMMARY = 200, 100_000
EVERY_RUN: Statement = ("TRUE", ())


def update(store: Store, where: Statement = EVERY_RUN) -> dict[int, IndexedRun]:
    """Indexes the stale runs that meet a condition. Returns, by key, those that were not stored."""
    unstored: dict[int, IndexedRun] = {}
    rows = search.stale_runs(store, where)
    for batch in _batches(_indexed(store, row) for row in rows):
        if unstored or not _try_to_store(store, batch):
            unstored.update((each.row.key, each) for each in batch)
    return unstored


def backlog(store: Store) -> int:
    """Counts the runs that have entries which the index lacks."""
    return len(search.stale_runs(store, EVERY_RUN))


def rebuild(store: Store) -> None:
    """Discards the whole index, and makes it again from the runs."""
    if store.database.size():
        search.clear(store)
        update(store)


def find(
    store: Store, where: Statement, phrases: Sequence[str], calling: str | None, model: str | None
) -> set[int]:
    """Returns the keys of the runs that hold all the phrases, and called the tool and the model.

    The result is complete for the runs that meet the condition `where`, and may hold others.
    """
    wanted = list(phrases)
    if calling is not None:
        wanted.append(_name_marker("step", calling))
    if model is not None:
        wanted.append(_name_marker("model", model))
    unstored = update(store, where)

    def runs_with(all_of: Sequence[str]) -> set[int]:
        keys = search.runs_with(store, all_of) - unstored.keys()
        for key, indexed in unstored.items():
            if any(all(holds(text, phrase) for phrase in all_of) for text in indexed.texts):
                keys.add(key)
        return keys

    keys = runs_with(wanted)
    if len(wanted) > 1:
        keys |= set.intersection(*(runs_with([_SPLIT, phrase]) for phrase in wanted))
    if not phrases:
        # A run that cannot be read is kept, so that a report can name it.
        keys |= runs_with([_UNREADABLE])
    return keys


def passages_in(texts: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yields the step's number and the words of each passage. The number 0 is the run itself."""
    for text in texts:
        for passage in text.split(_STEP)[1:]:
            number, _, words = passage.partition(" ")
            yield int(number), words


def _try_to_store(store: Store, batch: Sequence[IndexedRun]) -> bool:
    try:
        search.store_runs(store, batch)
    except Error:
        # Listing and searching only read, so they have to work where writing does not.
        return False
    return True


def _batches(runs: Iterable[IndexedRun]) -> Iterator[list[IndexedRun]]:
    batch: list[IndexedRun] = []
    size = 0
    for run in runs:
        batch.append(run)
        size += sum(map(len, run.texts))
        if size >= _CHARACTERS_PER_WRITE or len(batch) == _RUNS_PER_WRITE:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _indexed(store: Store, row: RunRow) -> IndexedRun:
    try:
        recording = load(store, row.id)
    except (Damaged, Unavailable):
        # With no length it stays stale, and so is read again once it has been restored.
        return IndexedRun(row, 0, Summary(), [_UNREADABLE])
    summary = Summary()
    pieces: Iterable[str] = _name_markers(recording)
    if not recording.pruning:
        summary = Summary(_one_line(_request_of, recording), _one_line(_outcome_of, recording))
        pieces = chain(pieces, _pieces(recording))
    return IndexedRun(row, recording.length, summary, _texts(pieces))


def _name_marker(kind: str, name: str) -> str:
    return f"{_MARKER}{kind}{digest_of(name)}"


def _name_markers(recording: Recording) -> list[str]:
    names = {("step", step.name) for step in recording.records}
    for step in recording.every_step:
        models = step.facts.get("model"), step.facts.get("answered_by")
        names.update(("model", str(model)) for model in models if model)
    return [_name_marker(kind, name) for kind, name in sorted(names)]


def _pieces(recording: Recording) -> Iterator[str]:
    """Yields the words of each passage that is new in the run."""
    from runback.query.passages import PassageReader

    reader = PassageReader(recording)
    seen: set[str] = set()
    for step in (*recording.every_step, None):
        for passage in reader.of_step(step) if step else reader.of_run():
            for piece in _pieces_of(passage.text):
                if piece not in seen:
                    seen.add(piece)
                    yield f"{_STEP}{step.number if step else 0} {piece}"


def _pieces_of(text: str) -> Iterator[str]:
    """A long text comes in pieces that overlap, so that any phrase lies within one of them."""
    length = _WORDS_PER_PIECE + MAX_SEARCH_WORDS
    words: list[str] = []
    for part in parts_of(text):
        words += words_of(part)
        start = 0
        while len(words) - start >= length:
            yield " ".join(words[start : start + length])
            start += _WORDS_PER_PIECE
        del words[:start]
    for start in range(0, len(words), _WORDS_PER_PIECE):
        yield " ".join(words[start:])


def _texts(pieces: Iterable[str]) -> list[str]:
    groups: list[list[str]] = [[]]
    size = 0
    for piece in pieces:
        if size + len(piece) > _LONGEST_TEXT:
            groups.append([])
            size = 0
        groups[-1].append(piece)
        size += len(piece) + 1
    if len(groups) > 1:
        groups = [[_SPLIT, *group] for group in groups]
    return [" ".join(group) for group in groups if group]


def _one_line(read: Callable[[Recording], str], recording: Recording) -> str | None:
    from runback.query.passages import UNREADABLE

    line = ""
    with suppress(*UNREADABLE):
        line = formatting.one_line(read(recording).lstrip()[:_READ_FOR_A_SUMMARY])
    return formatting.shortened(line, _LONGEST_SUMMARY) or None


def _request_of(recording: Recording) -> str:
    """Returns what the run was first asked, or failing that, how it was started."""
    from runback.providers.recorded import prompt_of

    given = recording.tree_or_none(recording.opening.input)
    if isinstance(given, str) and not given.startswith(("{", "[")):
        return given
    for step in recording.records:
        prompt = prompt_of(recording, step)
        # The earlier messages of a first request are examples, or the thread's history.
        for message in reversed(prompt.messages if prompt else ()):
            if message.role == "user" and message.text:
                return message.text
    if isinstance(given, dict) and len(given) == 1:
        [given] = given.values()
    if isinstance(given, str):
        return given
    return formatting.brief(given) if given else shlex.join(recording.launch.command)


def _outcome_of(recording: Recording) -> str:
    """Returns how the run ended. If it returned and printed nothing, that is its last reply."""
    from runback.providers.recorded import reply_of

    outcome = recording.outcome
    if outcome.get("exit_code") or "error" in outcome or "stopped" in outcome:
        return formatting.outcome(outcome)
    value = outcome.get("value")
    if value is not None:
        return value if isinstance(value, str) else formatting.brief(value)
    if printed := outcome.get("stdout", "").strip():
        return str(printed.rpartition("\n")[2])
    for step in reversed(recording.records if recording.closing else ()):
        reply = reply_of(recording, step)
        if reply and reply.text:
            return reply.text
    return ""
