"""Finding and showing runs, on which the other parts stand."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

from runback.core.errors import Error
from runback.core.records import Run, Step
from runback.query import description
from runback.query.files import FilesOf
from runback.runtime.base.specs import checked_tags
from runback.store import open_store, reader

Command = Sequence[str | os.PathLike[str]]


class Reading:
    def __init__(self, url: str | os.PathLike[str] | None = None) -> None:
        self._store = open_store(url)

    def __repr__(self) -> str:
        return f"Journal({self.url!r})"

    @property
    def url(self) -> str:
        return self._store.place

    def runs(
        self,
        *,
        tags: Mapping[str, str] | None = None,
        status: str | None = None,
        limit: int | None = None,
    ) -> list[Run]:
        """Newest first."""
        return reader.list_runs(self._store, checked_tags(tags), status, limit)

    @overload
    def show(self, run: Run | str) -> Run: ...
    @overload
    def show(self, run: Run | str, step: int | str) -> Step: ...
    def show(self, run: Run | str, step: int | str | None = None) -> Run | Step:
        """A run, or one of its steps."""
        found = self._find(run)
        return found if step is None else found.step(step)

    def describe(self, run: Run | str, step: int | str | None = None) -> dict[str, Any]:
        """A run, or one of its steps, as `show --json` prints it."""
        found = self._find(run)
        if step is None:
            return description.describe_run(found, self._store)
        return description.describe_step(found.step(step), FilesOf(found._recording, self._store))

    def _find_all(self, runs: Run | str | Iterable[Run | str]) -> list[Run]:
        given = [runs] if isinstance(runs, Run | str) else runs
        return list({run.id: run for run in map(self._find, given)}.values())

    def _find(self, run: Run | str) -> Run:
        return reader.find_run(self._store, run if isinstance(run, str) else run.id)


def words_of(command: Command) -> tuple[str, ...]:
    if isinstance(command, str):
        raise Error("A command is a list of words.", 'For example: ["python", "agent.py"]')
    return tuple(os.fspath(word) for word in command)
