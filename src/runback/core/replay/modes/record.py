"""The mode of a new run: every step that the policy allows runs live."""

from __future__ import annotations

from runback.core.replay.modes.base import Mode


class RecordMode(Mode):
    decide = Mode.decide_anew
