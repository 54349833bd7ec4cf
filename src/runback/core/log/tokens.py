"""What a journal keeps of a token exchange, which is a note and no step."""

from __future__ import annotations

from typing import Any

import msgspec

from runback.core.log.recording import Recording

TOPIC = "tokens"


class TokenNote(msgspec.Struct, frozen=True, omit_defaults=True):
    """One token exchange, as the journal keeps it. The field names are stored."""

    address: str
    purpose: str
    holder: str
    time: int
    inside: int = 0
    """The step that the exchange was made in, or 0."""
    status: int = 0
    reason: str = ""
    headers: list[tuple[str, str]] = []
    body: str = ""
    claims: dict[str, dict[str, Any]] = {}
    """For the placeholder of each JSON Web Token: its claims, which clients read."""
    error: str | None = None
    """What the client raised in place of a response, encoded."""
    spent: str | None = None
    """A hash of the code or the refresh token, if the service will not accept it again."""

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300


def token_notes(recording: Recording) -> list[TokenNote]:
    return msgspec.convert(recording.noted(TOPIC), list[TokenNote])
