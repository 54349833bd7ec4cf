"""Lists where a run got its data from: services, databases and files."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from runback.core.errors import Unavailable
from runback.core.log import accesses
from runback.core.log.entries import StepRecord
from runback.reports.contents import Contents


class DataSource(NamedTuple):
    kind: str
    """`service`, `server`, `retriever` or `file`."""
    name: str

    def __str__(self) -> str:
        return f"the {self.kind} {self.name}"


def sources_of(contents: Contents, steps: Sequence[StepRecord]) -> set[DataSource] | None:
    """Returns the sources of these steps, and the files that the run read outside any step.

    Returns None if a value that names a source is not available.
    """
    found = set()
    for step in steps:
        if step.kind == "retrieval":
            found.add(DataSource("retriever", step.name))
        if step.kind not in ("http", "service"):
            continue
        if not contents.recording.has(step.input):
            return None
        request = contents.recording.tree(step.input)
        if not isinstance(request, dict):
            continue
        # Effects count too, since many services are queried by POST.
        if step.kind == "http" and "url" in request:
            with suppress(ValueError):
                host = urlsplit(str(request["url"])).netloc.rpartition("@")[2]
                found.add(DataSource("service", host))
        elif "server" in request:
            found.add(DataSource("server", str(request["server"])))
    with suppress(Unavailable):
        found.update(_files(contents))
    return found


def _files(contents: Contents) -> Iterator[DataSource]:
    """Leaves out the run's own task and output: what its command names, and what it wrote."""
    noted = accesses.accesses_of(contents.recording)
    written = {each.path for each in noted if each.verb in accesses.FILE_WRITES}
    temporary = tuple(each.path + os.sep for each in noted if each.verb == "temporary")
    words = contents.launch.command if contents.launch else ()
    named = {os.path.basename(word.rpartition("=")[2]) for word in words}
    for access in noted:
        path = access.path
        is_own = path in written or path.startswith(temporary) or os.path.basename(path) in named
        if access.verb in ("read", "query", "database") and not is_own:
            yield DataSource("file", path)
