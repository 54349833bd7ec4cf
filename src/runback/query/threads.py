"""Links the runs of one conversation, and finds the questions that no later run has answered."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from runback.core.log import threads
from runback.core.log.entries import StepRecord
from runback.core.records import ASKED, Run
from runback.query import formatting
from runback.store import Store, browsing
from runback.store.database import Damaged
from runback.store.reader import list_runs

if TYPE_CHECKING:
    from runback.core.log.recording import Recording
    from runback.core.replay.inbox import Pending


class ThreadLink(NamedTuple):
    """A run's place in a thread. A fork has no neighbours, and is not a neighbour of any run."""

    thread: str
    previous: str | None
    next: str | None


def links_of(run: Run, store: Store) -> list[ThreadLink]:
    names = threads.threads_of(run._recording.every_step)
    if threads.TAG in run.tags:
        names = list(dict.fromkeys([run.tags[threads.TAG], *names]))
    if run.parent:
        return [ThreadLink(name, None, None) for name in names]
    links = []
    for name in names:
        previous = browsing.neighbour_in_thread(store, name, run.id, is_later=False)
        following = browsing.neighbour_in_thread(store, name, run.id, is_later=True)
        ids = (other.id if other else None for other in (previous, following))
        links.append(ThreadLink(name, *ids))
    return links


def question_of(recording: Recording, step: StepRecord) -> str:
    """Returns on one line what the agent asked at this step."""
    given = recording.tree_or_none(step.input)
    if not isinstance(given, dict):
        return "(the question is not available)"
    if "question" in given:
        return formatting.brief(given["question"])
    return "(a breakpoint)"


def questions_of(run: Run) -> list[str]:
    """Returns the questions with which the run ended. A damaged run has none."""
    if run.status == ASKED:
        with suppress(Damaged):
            recording = run._recording
            asked = threads.open_questions(recording.records)
            return [question_of(recording, step) for step in asked]
    return []


def unanswered(run: Run, store: Store) -> list[Pending]:
    """Returns the inbox's entry for each of the run's questions that is still open."""
    from runback.core.log.diagnostics import Wait
    from runback.core.replay.inbox import pending

    if run.status != ASKED or run.parent or run.home:
        return []
    recording = run._recording
    if recording.pruning or recording.is_foreign:
        return []
    found = []
    for step in threads.open_questions(recording.records):
        thread = step.facts["thread"]
        if not _has_continued(store, thread, run):
            reason = f"waits for a person's reply on the thread {thread}"
            found.append(pending(recording, Wait(step.number, step.name, "reply", reason)))
    return found


def _has_continued(store: Store, thread: str, run: Run) -> bool:
    """Whether a later run has taken a turn on the thread."""
    later = browsing.neighbour_in_thread(store, thread, run.id, is_later=True)
    while later:
        with suppress(Damaged):
            if threads.takes_a_turn(later._recording.every_step, thread):
                return True
        later = browsing.neighbour_in_thread(store, thread, later.id, is_later=True)
    return False


def inbox(store: Store) -> list[Pending]:
    found = []
    for run in list_runs(store, {}, ASKED, None):
        with suppress(Damaged):
            found += unanswered(run, store)
    return found
