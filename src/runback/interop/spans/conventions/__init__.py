"""What the attributes of a span mean. Each dialect has `kind_of(reading)`, which is None for a span
that it does not know, and `read(reading)`, which fills in what it can."""

from __future__ import annotations

import re

from runback.interop.spans.conventions import (
    adk,
    any_agent,
    events,
    genai,
    langfuse,
    logfire,
    openinference,
    openllmetry,
    own,
)
from runback.interop.spans.reading import OTHER, Reading
from runback.interop.spans.span import Span

# The more specific a dialect is, the earlier it comes. Langfuse's fields are derived from the rest.
_DIALECTS = (own, adk, any_agent, genai, logfire, openinference, openllmetry, events, langfuse)
_MODEL_WORDS = re.compile(
    r"(?:^|[._])(?:llm|prompts?|completions?|(?:input|output|total)_?tokens|tool_?calls?)(?:$|[._])",
    re.IGNORECASE,
)


def read(span: Span) -> Reading:
    reading = Reading(span)
    kinds = (kind for dialect in _DIALECTS if (kind := dialect.kind_of(reading)))
    reading.kind = next(kinds, None) or genai.likely_kind(reading)
    for dialect in _DIALECTS:
        dialect.read(reading)
    return reading


def unread(reading: Reading) -> list[str]:
    """The attributes that seem to tell of a model call, of which no dialect made anything."""
    if reading.kind == OTHER or reading.is_exact:
        return []
    keys = [key for key in reading.attributes if _MODEL_WORDS.search(key)]
    if reading.kind is None:
        operation = reading.text("gen_ai.operation.name")
        return [f"gen_ai.operation.name={operation}"] if operation else keys
    if reading.kind != "model" or reading.prompt.messages or reading.reply.messages:
        return []
    return [key for key in keys if not key.startswith(("gen_ai.", "llm.", "langfuse."))]
