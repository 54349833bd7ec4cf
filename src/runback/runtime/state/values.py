"""The way from an encoded value to a stored one, and back."""

from __future__ import annotations

from collections.abc import Iterable

from runback.core.codec import ArgumentEncoder, UnserializableField
from runback.core.log.diagnostics import Gap
from runback.core.log.entries import StepRecord
from runback.core.redaction import Redactor, describe_lost_secret
from runback.core.replay.modes.base import Mode
from runback.core.values.hashing import DeltaBases, Value
from runback.core.values.path_mapping import PathMapping
from runback.core.values.rope import Rope
from runback.runtime.state.control import RunControl


class ValueEncoder:
    def __init__(self, mode: Mode, control: RunControl, redactor: Redactor) -> None:
        self._mode = mode
        self._control = control
        self._delta_bases = DeltaBases()
        self._clean_inputs: dict[int, set[bytes]] = {}
        """For a replay: by size, the digests of the inputs that were recorded without a secret."""
        self.redactor = redactor
        self.arguments = ArgumentEncoder()
        self.path_mapping: PathMapping | None = None
        """Set if the agent works in a copy of its folder. Stored paths are the original's."""

    def expect_inputs(self, steps: Iterable[StepRecord]) -> None:
        """Spares a replay the search for secrets in an input that is stored exactly as it is."""
        for step in steps:
            ref = step.request
            if not ref.state:
                self._clean_inputs.setdefault(ref.size, set()).add(ref.digest)

    def to_stored(
        self, rope: Rope, unserializable: tuple[UnserializableField, ...], part: str
    ) -> Value:
        """Maps paths back, redacts and hashes, in that order. The run's lock is held.

        `part` names the value's place in its step, such as `input`, for the redaction rules.
        """
        if self.path_mapping:
            rope = Rope([self.path_mapping.to_original(bytes(rope))])
        if part == "input" and rope.size in self._clean_inputs:
            value = self._delta_bases.add(rope, unserializable)
            if value.ref.digest in self._clean_inputs[rope.size]:
                self.redactor.pass_input(rope)
                return value
        rope, state = self.redactor.redact_rope(rope, part)
        return self._delta_bases.add(rope, unserializable, state)

    def restore_secrets(self, data: bytes, step: int, part: str) -> bytes:
        """Puts secrets back into a recorded value before the agent gets it.

        If a secret is no longer known, a live run stops, because it could send the placeholder.
        """
        with self._control.lock:
            data, lost = self.redactor.restore(data)
            if lost and self._mode.is_live:
                self._control.refuse(Gap(step or None, part, describe_lost_secret(lost[0])))
            if lost:
                self._mode.diagnostics.placeholders.append(step)
        return data
