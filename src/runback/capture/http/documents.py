"""Reads the JSON in requests, in time that follows what is new in them.

An SDK sends the whole conversation again, as the last body with more items in one of its lists.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from runback.capture.http.wire import as_json
from runback.core.codec import TAG, Encoded, serialise
from runback.core.values.delta import common_length

_TAG = TAG.encode()
_WORTH_KEEPING = 4096


class Document(NamedTuple):
    tree: Any
    """None if the body is not JSON. Its parts may be another document's too, and are not edited."""
    stored: Any


class Documents:
    def __init__(self) -> None:
        self._last: tuple[bytes, dict[str, Any]] = b"", {}
        """Only a body that is spelt as it is stored."""

    def read(self, body: bytes) -> Document:
        if (tree := _grown(*self._last, body)) is None:
            if (tree := as_json(body)) is None or _TAG in body:
                return Document(tree, tree)
            # Encoding it here skips the walk that looks for types which JSON cannot have.
            if (data := serialise(tree)) != body:
                return Document(tree, Encoded(data))
        if type(tree) is dict and len(body) > _WORTH_KEEPING:
            self._last = body, tree
        return Document(tree, Encoded(body))


def _grown(last: bytes, tree: dict[str, Any], body: bytes) -> dict[str, Any] | None:
    """The body's tree, if it is the last one with items added to a list at its top."""
    at = common_length(last, body)
    ending, rest = last[at:], body[at:]
    if not (ending[:1] == b"]" and rest[:1] == b"," and rest.endswith(ending)) or _TAG in rest:
        return None
    # Only what closes a list at the top, and then the object, can be read after this opening.
    old, new = as_json(b'{"":[' + ending), as_json(spelt := b'{"":[' + rest[1:])
    if not (old and new and new[""] and "" not in tree and len(old) <= len(tree)):
        return None
    if serialise(new) != spelt or {**new, "": []} != old:
        return None
    key = list(tree)[-len(old)]
    return {**tree, key: tree[key] + new[""]} if tree[key] else None
