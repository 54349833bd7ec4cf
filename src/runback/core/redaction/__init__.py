"""Takes secrets out of values before they are hashed, matched or stored.

A placeholder stands where a secret was. It names the environment variable that held it, so that a
run replays under another key; or else it carries the secret's fingerprint, so that two different
calls never come to match.
"""

from runback.core.redaction.placeholders import (
    are_alike,
    describe_lost_secret,
    has_marker,
    has_placeholder,
    placeholder_for,
    variable_placeholder,
    with_readable_placeholders,
)
from runback.core.redaction.redactor import Redactor

__all__ = [
    "Redactor",
    "are_alike",
    "describe_lost_secret",
    "has_marker",
    "has_placeholder",
    "placeholder_for",
    "variable_placeholder",
    "with_readable_placeholders",
]
