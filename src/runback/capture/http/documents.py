"""Parses the JSON bodies of requests, in time that depends on what is new in them.

An SDK sends the whole conversation with each request, so a body is usually the previous body with
more items in one of its lists. Only those items are parsed. Otherwise a long run would take
quadratic time.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from runback.capture.http.wire import as_json
from runback.core.codec import TAG, Encoded, serialise
from runback.core.values.delta import common_length

_TAG = TAG.encode()
_MIN_BYTES_TO_REMEMBER = 4096
_OPENING = b'{"":['


class ParsedBody(NamedTuple):
    tree: Any
    """None if the body is not JSON. Other bodies may share its parts, so it must not be changed."""
    stored: Any
    """The value for the step's input."""


NOT_JSON = ParsedBody(None, None)


class BodyParser:
    def __init__(self) -> None:
        self._previous: tuple[bytes, dict[str, Any]] = b"", {}
        """The last large body whose bytes are exactly those that are stored, with its tree."""

    def read(self, body: bytes) -> ParsedBody:
        tree = _parse_extension(*self._previous, body)
        if tree is None:
            tree = as_json(body)
            if tree is None or _TAG in body:
                return ParsedBody(tree, tree)
            # Encoding the tree here saves the codec's search for types that JSON cannot have.
            data = serialise(tree)
            if data != body:
                return ParsedBody(tree, Encoded(data))
        if type(tree) is dict and len(body) > _MIN_BYTES_TO_REMEMBER:
            self._previous = body, tree
        return ParsedBody(tree, Encoded(body))


def _parse_extension(previous: bytes, tree: dict[str, Any], body: bytes) -> dict[str, Any] | None:
    """Returns the body's tree, if the body is the previous one with more items in a top-level list.

    `tree` is that of the previous body. Returns None for any other body.
    """
    shared = common_length(previous, body)
    old_ending, new_ending = previous[shared:], body[shared:]
    if old_ending[:1] != b"]" or new_ending[:1] != b",":
        return None
    if not new_ending.endswith(old_ending) or _TAG in new_ending:
        return None

    # After this opening, an ending parses only if it closes a top-level list and then the object.
    # The key "" then holds the added items, and the other keys are those that follow the list.
    new_text = _OPENING + new_ending[1:]
    old, new = as_json(_OPENING + old_ending), as_json(new_text)
    if not old or not new or not new[""]:
        return None
    if "" in tree or len(old) > len(tree):
        return None
    if serialise(new) != new_text or {**new, "": []} != old:
        return None
    key = list(tree)[-len(old)]
    if not tree[key]:
        return None
    return {**tree, key: tree[key] + new[""]}
