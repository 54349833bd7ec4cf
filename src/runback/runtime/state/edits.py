"""Follows what a step does to its arguments, and does it again when the step is served.

The agent may change the same objects while the step is suspended. So they are looked at whenever
control passes, and only what changed on the step's watch counts as its edit.
"""

from __future__ import annotations

from typing import Any

from runback.core.codec import ArgumentEncoder, Arguments, decode, encode, overwrite
from runback.core.values.hashing import digest_of


def fingerprint(arguments: Arguments) -> str:
    return digest_of(bytes(arguments.rope))[1:9].hex()


class Edits:
    def __init__(self, encoder: ArgumentEncoder, arguments: Arguments) -> None:
        self._encoder, self._latest = encoder, arguments
        self._has_run = False
        self._names: set[str] = set()
        self.before: str | None = None
        """The fingerprint of the arguments just before the step first edited one."""
        self.replayed_result: Any = None
        """The recorded result, once the step is served."""

    def edited_before_start(self) -> Arguments | None:
        """The arguments, if they were edited between the call and the start of its body."""
        return self._latest if not self._has_run and self._changed() else None

    def start_following(self) -> None:
        if self._has_run:
            self._changed()
        self._has_run = True

    def stop_following(self) -> None:
        earlier = self._latest
        if names := self._changed():
            self._names |= names
            self.before = self.before or fingerprint(earlier)

    def finish(self, result: Any) -> dict[str, Any]:
        """Returns what the step has to store of its edits, now that its function has ended."""
        if not self._names:
            return {}
        return {name: value for name, value in self._latest.values.items() if name in self._names}

    def decode(self, data: bytes) -> dict[str, Any]:
        """The edits as they were stored."""
        edited: dict[str, Any] = decode(data)
        return edited

    def repeat(self, edited: dict[str, Any], before: str | None) -> str | None:
        """Makes the recorded edits, or names an argument on which that would not be faithful."""
        self._changed()
        is_as_it_was = fingerprint(self._latest) == before
        for name, value in edited.items():
            held = self._latest.values.get(name)
            if encode(held) != encode(value) and not (is_as_it_was and overwrite(held, value)):
                return name
        return None

    def _changed(self) -> set[str]:
        names = set(self._encoder.edited(self._latest))
        if names:
            self._latest = self._encoder.encode(self._latest.step, self._latest.values)
        return names
