"""Review, audit and scorecard."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

from runback.core.records import Run
from runback.journal.reading import Reading
from runback.query.files import FilesOf
from runback.query.selection import Moment, select
from runback.reports import signoffs
from runback.reports.audit import Audit, audit
from runback.reports.contents import Contents
from runback.reports.review import Review, review
from runback.reports.scorecard import Scorecard, scorecard
from runback.reports.signoffs import Correction, Signoff
from runback.runtime.base.configuration import find_settings
from runback.runtime.base.specs import checked_tags


class Reviewing(Reading):
    def review(self, run: Run | str) -> Review:
        """Each consequential action, what to look at first, and the notes and sign-offs."""
        found = self._find(run)
        recording = found._recording
        files = FilesOf(recording, self._store).of_step if recording.workspace else lambda _: None
        return review(found, files, self._runs_after(found))

    def note(self, run: Run | str, *, by: str, wrong: str, found: str, change: str) -> Correction:
        """Appends a correction: what was wrong, how it was found, and what should change."""
        return signoffs.correct(self._store, self._find(run).id, by, wrong, found, change)

    def signoff(self, run: Run | str, *, owner: str, version: str, fallback: str) -> Signoff:
        """Appends who answers for the agent as it ran here, the version that they accept, and what
        to fall back on. It is stale from the start if a later run already differs."""
        signed = self._find(run)
        signoffs.sign(self._store, signed.id, owner, version, fallback)
        return signoffs.signoffs_of(Contents(signed._load()), self._runs_after(signed))[-1]

    def scorecard(
        self,
        *,
        tags: Mapping[str, str] | None = None,
        status: str | None = None,
        since: Moment = None,
        until: Moment = None,
        name: str | None = None,
        calling: str | None = None,
        limit: int | None = None,
    ) -> Scorecard:
        """Figures over the runs that fit, which are chosen as for `cohort`."""
        runs = select(self._store, checked_tags(tags), status, since, until, name, calling, limit)
        return scorecard(runs, find_settings(os.getcwd()).prices)

    def audit(self, run: Run | str) -> Audit:
        """What the record preserves, and whether that allows a replay."""
        return audit(Contents(self._find(run)._recording))

    def _runs_after(self, run: Run) -> Iterator[Run]:
        """Those of the same agent, oldest first. A fork is an experiment, and does not count."""
        for other in reversed(self.runs()):
            if other.name == run.name and other.parent is None and other.started > run.started:
                yield other
