"""Redacts a span before it is held, which is before it is known what step the span will be."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.redaction import Redactor
from runback.core.settings import Settings
from runback.interop.spans.span import Span
from runback.providers.loose import show, structured
from runback.runtime.base.redacting import redactor_for

_PARTS = ("input", "output")
_MODEL_CALL_KEYS = {"body", "messages", "choices", "message", "content", "function", "arguments"}


def check_settings(settings: Settings) -> None:
    """Refuses rules that apply to the shape of a step, because a held span would escape them."""
    hint = "Write the spans to a file, and use: runback import FILE"
    if settings.limits_capture:
        raise Error("A collector holds whole spans, so it cannot obey the setting `capture`.", hint)
    for path in settings.redact.paths:
        keys = set(re.findall(r"[a-z_]\w*", path.lower())) - {*_PARTS}
        if not keys or keys & _MODEL_CALL_KEYS:
            raise Error(f"A collector cannot find the redaction path {path!r} in a span.", hint)


class SpanRedactor:
    """Redacts the spans of one trace, and remembers the secrets that it has seen in them."""

    def __init__(self, settings: Settings) -> None:
        self._redactor: Redactor = redactor_for(settings)
        self._has_paths = bool(settings.redact.paths)

    def encode(self, spans: Sequence[Span]) -> list[bytes]:
        if self._has_paths:
            spans = [self._without_fields(span) for span in spans]
        once = [self.redact(msgspec.json.encode(span)) for span in spans]
        # A later span may have revealed a secret that an earlier one holds.
        return [self.redact(data) for data in once]

    def redact(self, data: bytes) -> bytes:
        return self._redactor.redact_data(data)

    def _without_fields(self, span: Span) -> Span:
        events = [
            replace(
                event, attributes=self._attributes(event.attributes), body=self._value(event.body)
            )
            for event in span.events
        ]
        return replace(span, attributes=self._attributes(span.attributes), events=events)

    def _attributes(self, attributes: dict[str, Any]) -> dict[str, Any]:
        return {key: self._value(value) for key, value in attributes.items()}

    def _value(self, value: Any) -> Any:
        """Applies the redaction paths to a value that may become a step's input or its output."""
        tree = structured(value)
        if not isinstance(tree, dict | list):
            return value
        data = original = msgspec.json.encode(tree)
        for part in _PARTS:
            data = self._redactor.redact_data(data, part)
        if data == original:
            return value
        redacted = msgspec.json.decode(data)
        return show(redacted) if isinstance(value, str) else redacted
