"""The conventions that say what the attributes of a span mean.

Each convention is a module with two functions. `kind_of(parsed)` returns the kind of step, or None
for a span that the convention does not know. `read(parsed)` fills in what it can. They are called
only for a span with an attribute that starts with one of the module's `PREFIXES`, where each event
counts as an attribute `event:NAME`.
"""

from __future__ import annotations

import re
from functools import lru_cache
from types import ModuleType

from runback.interop.spans.conventions import (
    adk,
    any_agent,
    events,
    genai,
    langfuse,
    langsmith,
    logfire,
    mlflow,
    native,
    openinference,
    openllmetry,
    vercel,
)
from runback.interop.spans.parsed_span import OTHER, ParsedSpan
from runback.interop.spans.prompts import KnownMessages
from runback.interop.spans.span import Span

# More specific conventions come first. Langfuse is last, as it derives its fields from the others.
_CONVENTIONS = (
    native,
    adk,
    any_agent,
    langsmith,
    mlflow,
    vercel,
    genai,
    logfire,
    openinference,
    openllmetry,
    events,
    langfuse,
)
_MODEL_WORDS = re.compile(
    r"(?:^|[._])(?:llm|prompts?|completions?|(?:input|output|total)_?tokens|tool_?calls?)(?:$|[._])",
    re.IGNORECASE,
)


def read(span: Span, known_messages: KnownMessages) -> ParsedSpan:
    parsed = ParsedSpan(span, known_messages)
    present = _conventions_of((*span.attributes, *(f"event:{each.name}" for each in span.events)))
    kinds = (kind for convention in present if (kind := convention.kind_of(parsed)))
    parsed.kind = next(kinds, None) or genai.likely_kind(parsed)
    for convention in present:
        convention.read(parsed)
    return parsed


@lru_cache(maxsize=128)
def _conventions_of(keys: tuple[str, ...]) -> list[ModuleType]:
    return [each for each in _CONVENTIONS if any(key.startswith(each.PREFIXES) for key in keys)]


def unread_attributes(parsed: ParsedSpan) -> list[str]:
    """Returns the attributes that seem to describe a model call but that no convention read."""
    if parsed.kind == OTHER or parsed.is_native:
        return []
    if parsed.kind not in (None, "model") or parsed.prompt.messages or parsed.reply.messages:
        return []
    keys = [key for key in parsed.attributes if _MODEL_WORDS.search(key)]
    if parsed.kind is None:
        operation = parsed.text("gen_ai.operation.name")
        return [f"gen_ai.operation.name={operation}"] if operation else keys
    return [
        key
        for key in keys
        if not key.startswith(("gen_ai.", "llm.", "langfuse.", "langsmith.", "mlflow."))
    ]
