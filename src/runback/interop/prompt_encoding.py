"""Encodes the requests of one conversation without going through its earlier messages again."""

from __future__ import annotations

from typing import Any

from runback.core.codec import encode
from runback.core.values.rope import Rope
from runback.interop.traces import Prefix
from runback.providers.chat_format import ChatMessage

_MESSAGES_PER_BLOCK = 64
_ENDING = b"]}}"


class PromptEncoder:
    """Keeps the encoded messages of the latest conversation, joined in blocks.

    The encoder of a running agent's arguments compares every message at every call, because the
    agent may have edited one. A `Prefix` never changes, so only its new messages need any work.
    """

    def __init__(self) -> None:
        self._whole: list[ChatMessage] | None = None
        self._blocks: list[bytes] = []
        self._latest: list[bytes] = []

    def encode(self, request: dict[str, Any], messages: Prefix) -> Rope | None:
        """Encodes a request whose body ends with an empty list, with the messages in that list.

        Returns None if a part of the request cannot be stored.
        """
        count = len(self._blocks) * _MESSAGES_PER_BLOCK + len(self._latest)
        if messages.whole is not self._whole or len(messages) < count:
            self._whole = messages.whole
            self._blocks = []
            self._latest = []
            count = 0
        for index in range(count, len(messages)):
            encoded = encode(messages[index])
            if encoded.unserializable:
                return None
            if len(self._latest) == _MESSAGES_PER_BLOCK:
                self._blocks.append(b"".join(self._latest))
                self._latest = []
            self._latest.append(b"," + encoded.data if index else encoded.data)
        outline = encode(request)
        if outline.unserializable or not outline.data.endswith(b"[" + _ENDING):
            return None
        return Rope([outline.data.removesuffix(_ENDING), *self._blocks, *self._latest, _ENDING])
