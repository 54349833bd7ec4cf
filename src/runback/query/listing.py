"""Says what each run in a list was about, and where a search matched it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import asdict

from runback.core.errors import Unavailable
from runback.core.records import Run
from runback.core.scores import Score
from runback.query import indexing
from runback.query.scores import scores_by_run
from runback.query.words import joined_words, phrases_of, relevance, snippet_of
from runback.store import Store, search
from runback.store.conditions import in_chunks, is_one_of
from runback.store.database import Damaged
from runback.store.reader import load


class Hit(msgspec.Struct, frozen=True):
    """The place in a run that matches a search best.

    Attributes:
        step: The step's number, or None for the run's own input or outcome.
        part: `message`, `arguments`, `result` or `error`.
        snippet: One line of the text around the match.
    """

    step: int | None
    part: str
    snippet: str


class ListedRun(msgspec.Struct, frozen=True):
    """A run with what a list shows of it.

    Attributes:
        run: The run.
        request: The start of its first request, or None if that is not known.
        outcome: The start of its answer or error, or None if that is not known.
        scores: Its current scores.
        hit: Where the search matched, or None without a search.
    """

    run: Run
    request: str | None
    outcome: str | None
    scores: tuple[Score, ...]
    hit: Hit | None

    def to_json(self) -> dict[str, Any]:
        """Returns the run as `runback runs --json` prints it."""
        from runback.query.description import describe_scores, summarise

        return {
            **summarise(self.run),
            **describe_scores(self.run, self.scores),
            "request": self.request,
            "outcome": self.outcome,
            "hit": asdict(self.hit) if self.hit else None,
        }


def describe(store: Store, runs: Sequence[Run], search_text: str | None = None) -> list[ListedRun]:
    """Returns each run with its summary and, given a search, its hit. The order is kept."""
    phrases = [] if search_text is None else phrases_of(search_text)
    listed = []
    for some in in_chunks(runs):
        ids = [run.id for run in some]
        scores = scores_by_run(store, ids)
        where = is_one_of("id", ids)
        unstored = {each.row.id: each for each in indexing.update(store, where).values()}
        summaries = search.summaries(store, where)
        summaries.update((id, each.summary) for id, each in unstored.items())
        for run in some:
            hit = None
            if phrases:
                fresh = unstored.get(run.id)
                texts = fresh.texts if fresh else search.texts_of(store, run.id)
                hit = _hit(store, run, texts, phrases)
            request, outcome = summaries.get(run.id, search.Summary())
            listed.append(ListedRun(run, request, outcome, tuple(scores[run.id]), hit))
    return listed


def _hit(store: Store, run: Run, texts: Sequence[str], phrases: Sequence[str]) -> Hit | None:
    """Finds the step from the index, so that only that step's values have to be read."""
    from runback.query.passages import PassageReader

    indexed = indexing.passages_in(texts)
    number, words = max(indexed, key=lambda each: relevance(each[1], phrases), default=(0, ""))
    if not any(relevance(words, phrases)):
        return None
    try:
        recording = load(store, run.id)
    except (Damaged, Unavailable):
        return None
    reader = PassageReader(recording)
    step = recording.step(number)
    passages = reader.of_step(step) if step else reader.of_run()
    if not passages:
        return None
    best = max(passages, key=lambda each: relevance(joined_words(each.text), phrases))
    return Hit(number or None, best.part, snippet_of(best.text, phrases))
