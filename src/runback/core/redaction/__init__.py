"""Removes secrets from values before they are hashed, matched or stored.

A placeholder replaces each secret. If the secret came from an environment variable, the placeholder
names the variable, so that the run can be replayed with another key. Otherwise the placeholder
holds a fingerprint of the secret, so that two different calls never match.

`Redactor` is the entry point. It works on encoded values, and `secrets.py` says what it looks for.
Throughout the package, a *keyword* is a short text that has to be present for a search to succeed.
Looking for a keyword is cheap, and lets most values skip most searches.
"""

from runback.core.redaction.placeholders import (
    describe_lost_secret,
    differ_only_by_redaction,
    has_marker,
    has_placeholder,
    placeholder_for,
    variable_placeholder,
    with_readable_placeholders,
)
from runback.core.redaction.redactor import Redactor

__all__ = [
    "Redactor",
    "describe_lost_secret",
    "differ_only_by_redaction",
    "has_marker",
    "has_placeholder",
    "placeholder_for",
    "variable_placeholder",
    "with_readable_placeholders",
]
