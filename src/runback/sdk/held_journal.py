"""The journal of a fork that is going to be parked, and so does not know yet which fork it is."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from runback.core.codec import decode, encode, serialise
from runback.core.log.entries import Entry, RunStarted
from runback.core.replay.modes.fork import ForkMode
from runback.core.values.hashing import Value
from runback.runtime.base.specs import ForkSpec
from runback.runtime.state.run import RunContext
from runback.store import Store, open_store
from runback.store.database import Statement
from runback.store.leases import Lease
from runback.store.writer import Writer


class HeldWriter(Writer):
    """Keeps a fork's entries in memory, until a copy of the process has a run to write them to.

    Args:
        store: The store, which is not written.
        opening: The run's first entry.
        launch: The value that says how the agent is started.
        values: The other values of the first entry.
    """

    def __init__(
        self, store: Store, opening: RunStarted, launch: Value, values: Iterable[Value | None]
    ) -> None:
        super().__init__(store, opening.run, ())
        self._opening = opening
        self._launch = launch
        self._first_values = list(values)
        self._held: list[tuple[Entry, list[Value | None]]] = []
        self.is_whole = True
        """False once something was written that names the run, and so cannot be held."""

    def add(self, entry: Entry, values: Iterable[Value | None] = ()) -> None:
        """Holds an entry."""
        self._held.append((entry, list(values)))

    def spool(self, step: int, part: int, data: bytes) -> None:
        """Drops a chunk."""
        self.is_whole = False

    def add_beside(self, statements: Sequence[Statement]) -> None:
        """Drops rows."""
        self.is_whole = False

    def commit(self) -> None:
        """Does nothing."""

    def commit_alone(self, entry: Entry) -> None:
        """Holds an entry."""
        self.add(entry)

    def release(self, run: RunContext, spec: ForkSpec) -> None:
        """Creates a fork in the store, and has the run continue as that fork.

        Args:
            run: The run whose entries were held.
            spec: The fork. Its launcher holds the lease.

        Raises:
            Error: If the id is taken, or the store cannot be used.
        """
        assert isinstance(run.mode, ForkMode) and self._opening.branch
        change = run.values.redactor.redact_data(serialise(spec.change.parts())).decode()
        launch = Value.of(encode(decode(self._launch.data) | {"change": change}))
        run.opening = replace(
            self._opening,
            run=spec.run,
            started=run.control.tick(),
            launch=launch.ref,
            branch=replace(self._opening.branch, at=spec.change.at),
        )
        lease = Lease(open_store(spec.store), spec.run, spec.token, spec.owner)
        values = [launch, *self._first_values]
        writer = Writer.create(
            lease.store, run.opening, values, claim=lease.claim, parent=run.mode.recording
        )
        for entry, entry_values in self._held:
            writer.add(entry, entry_values)
        run.recorder.writer = writer
        run.recorder.lease = lease
