"""Who made a decision, as something other than the person vouches for it."""

from __future__ import annotations

import msgspec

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
