"""The interface of a provider that stores each response under an id.

A request can then continue a stored response in place of repeating the conversation. It can also
ask for the reply to be made in the background, and fetch that reply later.
"""

from __future__ import annotations

from abc import abstractmethod
from typing import Any
from urllib.parse import unquote

from msgspec.structs import replace

from runback.providers.base import Provider
from runback.providers.conversation import Reply
from runback.providers.loose import Object, as_str, parse, without
from runback.providers.streams import read_events


class StatefulProvider(Provider):
    previous_key: str
    """The field in which a request names the response that it continues."""
    _collection: str
    """The part of a path that comes before a response's id."""

    def reply(self, text: str) -> Reply:
        reply = super().reply(text)
        if reply.is_whole or reply.error:
            return reply
        return replace(reply, pending_id=as_str(self.document_in(text)[0].get("id")) or None)

    def fetched_id(self, path: str) -> str | None:
        """Returns the id of the response that a GET of this path fetches, if it fetches one."""
        collection, _, response_id = path.rpartition("/")
        return unquote(response_id) if collection.endswith(self._collection) else None

    def document_in(self, text: str) -> tuple[Object, bool]:
        """Returns the document in a response body, and whether the model has finished with it."""
        document = parse(text)
        if isinstance(document, dict):
            return document, not self._is_pending(document)
        return self._assemble(read_events(text.lstrip()))

    def previous_id(self, request: Object) -> str:
        return as_str(request.get(self.previous_key))

    def with_previous_turn(self, request: Object, earlier: Object, document: Object) -> Object:
        """Puts the earlier request's input and its reply in place of that reply's id."""
        items = [
            *self._input_items(earlier),
            *self._history_items(document),
            *self._input_items(request),
        ]
        continued = {**without(request, self.previous_key), "input": items}
        if previous := self.previous_id(earlier):
            continued[self.previous_key] = previous
        return continued

    def with_referenced_items(self, request: Object, document: Object) -> Object:
        """Puts the document's items in place of references to them. Returns `request` if none."""
        return request

    def _is_pending(self, document: Object) -> bool:
        return document.get("status") in ("queued", "in_progress")

    @abstractmethod
    def _input_items(self, request: Object) -> list[Any]:
        """Returns the request's input as a list that can be part of a longer conversation."""

    @abstractmethod
    def _history_items(self, document: Object) -> list[Object]:
        """Returns the reply as input for a server that has never seen it."""
