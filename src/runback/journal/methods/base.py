"""Holds the store of a `Journal`, and finds the runs that its methods are given."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from runback.core.records import Run
from runback.store import open_store, reader

if TYPE_CHECKING:
    from runback.core.log.recording import Recording

FilePath = str | os.PathLike[str]


class JournalBase:
    """Opens the store, which the methods of every topic use."""

    def __init__(self, url: FilePath | None = None) -> None:
        self._store = open_store(url)

    def __repr__(self) -> str:
        return f"Journal({self.url!r})"

    @property
    def url(self) -> str:
        """The store's folder or URL, without any password."""
        return self._store.place

    def _find(self, run: Run | str) -> Run:
        return reader.find_run(self._store, run if isinstance(run, str) else run.id)

    def _find_all(self, runs: Run | str | Iterable[Run | str]) -> list[Run]:
        given = [runs] if isinstance(runs, Run | str) else runs
        return list({run.id: run for run in map(self._find, given)}.values())

    def _recording_if_stored(self, id: str) -> Recording | None:
        return self._find(id)._recording if self._store.run(id) else None
