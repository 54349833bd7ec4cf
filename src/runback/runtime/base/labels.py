"""Checks the names that a user gives to a run, and finds the user's own name."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from runback.core.errors import Error

_MAX_NAME_LENGTH = 200


def checked_id(given: str) -> str:
    is_text = isinstance(given, str) and given.isprintable() and 0 < len(given) <= _MAX_NAME_LENGTH
    if not is_text or given != given.strip() or given.startswith("-") or given.lower() == "last":
        raise Error(
            f"{given!r} cannot be a run's id.",
            f"Use up to {_MAX_NAME_LENGTH} printable characters, not starting with '-', "
            "and not 'last'.",
        )
    return given


def checked_identity(identity: str | None) -> str | None:
    if identity is not None and not (isinstance(identity, str) and identity.isprintable()):
        raise Error(f"`identity=` must be a line of text, not {identity!r}.")
    return identity


def checked_group(group: str | None) -> str | None:
    if group is None:
        return None
    is_text = isinstance(group, str) and group.isprintable()
    if not (is_text and 0 < len(group.strip()) <= _MAX_NAME_LENGTH):
        raise Error(
            f"{group!r} cannot be a group's name.", f"Use up to {_MAX_NAME_LENGTH} characters."
        )
    return group


def checked_tags(tags: Mapping[str, Any] | None) -> dict[str, str]:
    checked = {}
    for name, value in (tags or {}).items():
        is_simple = isinstance(name, str) and isinstance(value, str | int | float)
        if not (is_simple and name and f"{name}{value}".isprintable()):
            raise Error(f"The tag {name!r} needs a name and a value that are lines of text.")
        checked[name] = str(value)
    return checked


def login_name() -> str:
    """Returns the name under which a person decides or scores, unless they give another."""
    import getpass

    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"user {os.getuid()}"
