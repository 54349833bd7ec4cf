"""Text that differs from one run to the next although the agent has not changed."""

from __future__ import annotations

import re

_TEMPORARY_PATH = re.compile(
    r"(?<![\w./\\-])[\w./\\-]*"
    r"(?:[/\\](?:tmp|Temp|T)[/\\][\w.-]*[a-z0-9_]{8}|\btmp[a-z0-9_]{8}|\bpytest-\d+)"
)
"""Matches a path up to the end of the random name that `tempfile` chose."""
_ANSI_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_PADDING = re.compile(r"([-=_*#~.─━═ ])\1+")
"""Rules and padding depend on the terminal's width, and a row of dots on how long a wait took."""
_VARYING = re.compile(
    "|".join(
        (
            r"\b0x[0-9a-f]{6,}",  # an object's address
            r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![0-9a-f])[0-9a-f]{32}\b",  # a UUID
            r"(?:\d{4}-\d\d-\d\d[T ])?\d\d?:\d\d:\d\d(?:[.,]\d+)?",  # a time, or a `timedelta`
            r"datetime\.(?:datetime|timedelta)\([^()]*\)",
            r"\b\d+\.\d+(?:e-\d+)? ?(?:s|secs?|seconds)\b|\b\d+(?:\.\d+)? ?(?:ms|µs|ns)\b",
            r"\b(?:elapsed|took|duration|latency)\w*(?: time)?\W{0,4}\d[\d.e-]*",
            r"\b(?:localhost|127\.0\.0\.1):\d+|\bp?pid\W{1,3}\d+",
            r"\b(?:ru_)?(?:max)?rss\W{1,3}\d[\d.]*",
            r"\bmem(?:ory)?(?: us(?:e|ed|age))?\W{1,3}\d[\d.]* ?[kmg]i?b\b",
            r"\bcpu(?:[ _]time)?\W{1,3}\d+\.\d+(?:e-\d+)?",
            r"\bthread(?:[ _]id)?\W{1,3}\d{14,15}\b",  # the address that `get_ident` gives
        )
    ),
    re.IGNORECASE,
)


def without_temporary_paths(text: str) -> str:
    return _TEMPORARY_PATH.sub("*", text)


def stable_part(line: str) -> str:
    """A printed line without times, random ids, and details that depend on the machine."""
    line = without_temporary_paths(_ANSI_ESCAPE.sub("", line))
    return _PADDING.sub(r"\1", _VARYING.sub("*", line)).strip()
