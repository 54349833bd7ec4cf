"""The conventions that say what the attributes of a span mean.

Each convention is a module with two functions. `kind_of(parsed)` returns the kind of step, or None
for a span that the convention does not know. `read(parsed)` fills in what it can.
"""

from __future__ import annotations

import re

from runback.interop.spans.conventions import (
    adk,
    any_agent,
    events,
    genai,
    langfuse,
    logfire,
    native,
    openinference,
    openllmetry,
)
from runback.interop.spans.parsed_span import OTHER, ParsedSpan
from runback.interop.spans.span import Span

# More specific conventions come first. Langfuse is last, as it derives its fields from the others.
_CONVENTIONS = (
    native,
    adk,
    any_agent,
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


def read(span: Span) -> ParsedSpan:
    parsed = ParsedSpan(span)
    kinds = (kind for convention in _CONVENTIONS if (kind := convention.kind_of(parsed)))
    parsed.kind = next(kinds, None) or genai.likely_kind(parsed)
    for convention in _CONVENTIONS:
        convention.read(parsed)
    return parsed


def unread_attributes(parsed: ParsedSpan) -> list[str]:
    """Returns the attributes that seem to describe a model call but that no convention read."""
    if parsed.kind == OTHER or parsed.is_native:
        return []
    keys = [key for key in parsed.attributes if _MODEL_WORDS.search(key)]
    if parsed.kind is None:
        operation = parsed.text("gen_ai.operation.name")
        return [f"gen_ai.operation.name={operation}"] if operation else keys
    if parsed.kind != "model" or parsed.prompt.messages or parsed.reply.messages:
        return []
    return [key for key in keys if not key.startswith(("gen_ai.", "llm.", "langfuse."))]
