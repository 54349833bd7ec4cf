"""Who made a decision, as something other than the person vouches for it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from runback.core.errors import Error
from runback.core.stored_names import stored_as

PROXY = "proxy"
DATABASE = "database"
SYSTEM = "system"
_IN_WORDS = {PROXY: "signed in as", DATABASE: "database role", SYSTEM: "system user"}


class Authenticated(msgspec.Struct, frozen=True):
    """The identity that is kept beside the name that a person typed.

    Attributes:
        name: The user or role.
        source: What vouches for it: a sign-in `proxy`, the `database` or the operating `system`.
    """

    name: str
    source: str

    def __str__(self) -> str:
        return f"{_IN_WORDS.get(self.source, self.source)} {self.name}"


def with_identity(name: str | None, authenticated: Authenticated | None) -> str:
    """Returns a typed name with the identity behind it, as in `Ada (system user ada)`."""
    if authenticated is None:
        return name or ""
    return f"{name} ({authenticated})"


class Decider(msgspec.Struct, frozen=True):
    """A person who is making a decision, and what is known of how they made it."""

    name: str
    authenticated: Authenticated
    seconds: float | None = None
    """How long the person worked on the decision, if that was measured."""
    seen: str | None = None
    """The fingerprint of what the person was shown. The decision is refused if that has changed."""

    @property
    def details(self) -> dict[str, Any]:
        """What is stored beside the name."""
        details: dict[str, Any] = {"authenticated": msgspec.to_builtins(self.authenticated)}
        if self.seconds is not None:
            details["seconds"] = self.seconds
        return details


@stored_as("runback.core.identity:Outdated")
class Outdated(Error):
    """What a person was shown has changed, so their decision was not recorded."""


def authenticated_in(details: Mapping[str, Any]) -> Authenticated | None:
    """Reads a stored identity. An old decision has none, and a bundle may hold anything."""
    try:
        return msgspec.convert(details.get("authenticated"), Authenticated)
    except msgspec.ValidationError:
        return None
