"""Follows what a step does to its arguments, and does the same when the step is replayed.

Other tasks may change the same objects while the step is suspended. So the arguments are compared
each time the step's function starts or stops running, and only what changed while the function ran
counts as the step's edit.
"""

from __future__ import annotations

from typing import Any

from runback.core.codec import ArgumentEncoder, Arguments, decode, encode, overwrite
from runback.core.values.hashing import digest_of


def fingerprint(arguments: Arguments) -> str:
    return digest_of(bytes(arguments.rope))[1:9].hex()


class Edits:
    """One step's edits to its arguments."""

    def __init__(self, encoder: ArgumentEncoder, arguments: Arguments) -> None:
        self._encoder = encoder
        self._latest = arguments
        self._has_run = False
        self._edited_names: set[str] = set()
        self.before: str | None = None
        """The fingerprint that the arguments had just before the step's first edit."""
        self.replayed_result: Any = None
        """The recorded result, once the step has been replayed."""

    def edited_before_start(self) -> Arguments | None:
        """Returns the arguments if another task has edited them before the function started."""
        if not self._has_run and self._refresh():
            return self._latest
        return None

    def start_following(self) -> None:
        """Is called when the step's function starts, or continues after an `await` or a `yield`."""
        if self._has_run:
            self._refresh()
        self._has_run = True

    def stop_following(self) -> None:
        """Is called when the step's function ends or is suspended."""
        earlier = self._latest
        if names := self._refresh():
            self._edited_names |= names
            if self.before is None:
                self.before = fingerprint(earlier)

    def finish(self, result: Any) -> dict[str, Any]:
        """Returns what the step has to store of its edits, now that its function has ended."""
        if not self._edited_names:
            return {}
        values = self._latest.values
        return {name: value for name, value in values.items() if name in self._edited_names}

    def decode(self, data: bytes) -> dict[str, Any]:
        """Reads back what `finish` returned."""
        edited: dict[str, Any] = decode(data)
        return edited

    def repeat(self, edited: dict[str, Any], before: str | None) -> str | None:
        """Makes the recorded edits. Returns the name of an argument for which that fails.

        An argument is overwritten only if the arguments still have the fingerprint `before`.
        Otherwise the overwrite would discard another task's edit.
        """
        self._refresh()
        is_unchanged = fingerprint(self._latest) == before
        for name, value in edited.items():
            argument = self._latest.values.get(name)
            if encode(argument) == encode(value):
                continue
            if not (is_unchanged and overwrite(argument, value)):
                return name
        return None

    def _refresh(self) -> set[str]:
        """Returns the names of the arguments that have changed since the last refresh."""
        names = set(self._encoder.edited(self._latest))
        if names:
            self._latest = self._encoder.encode(self._latest.step, self._latest.values)
        return names


class NoEdits(Edits):
    """For a function that cannot edit its arguments, which are then not compared after it has run.

    Another task can still edit them before the function starts.
    """

    def start_following(self) -> None:
        self._has_run = True

    def stop_following(self) -> None:
        pass
