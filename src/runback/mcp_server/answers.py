"""Keeps answers short enough for a model's context, and says where something was left out."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from runback.core.errors import Error

MAX_CHARACTERS = 8000

_PAGE_CHARACTERS = MAX_CHARACTERS - 100
"""This leaves room for the line that names the next page."""
_MAX_TEXT = 300
_MAX_ITEMS = 12


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def as_lines(fields: Mapping[str, Any]) -> str:
    """Writes one field on each line, and leaves out the fields that hold nothing."""
    return "\n".join(f"{name}: {as_json(value)}" for name, value in present(fields).items())


def present(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, [], (), {})}


def shortened(value: Any) -> Any:
    """Cuts the long texts and lists in a report, and marks each cut."""
    if isinstance(value, str) and len(value) > _MAX_TEXT:
        return f"{value[:_MAX_TEXT]}… ({len(value) - _MAX_TEXT:,} more characters)"
    if isinstance(value, dict):
        return {name: shortened(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [shortened(item) for item in value[:_MAX_ITEMS]]
        if len(value) > _MAX_ITEMS:
            items.append(f"… ({len(value) - _MAX_ITEMS:,} more)")
        return items
    return value


def page_of(answer: str, page: int) -> str:
    """Returns one page of an answer. A page ends with a whole line where it can."""
    starts = [0]
    while len(answer) - starts[-1] > _PAGE_CHARACTERS:
        end = starts[-1] + _PAGE_CHARACTERS
        line_break = answer.rfind("\n", end - _PAGE_CHARACTERS // 4, end)
        starts.append(end if line_break < 0 else line_break + 1)
    if page > len(starts):
        raise Error(f"There is no page {page}.", f"The last page is {len(starts)}.")
    if page == len(starts):
        return answer[starts[-1] :]
    text = answer[starts[page - 1] : starts[page]].removesuffix("\n")
    return f"{text}\n[Page {page} of {len(starts)}. For more, call again with page={page + 1}.]"


def capped(answer: str) -> str:
    """Cuts an answer that has no pages, because asking again would run the agent again."""
    if len(answer) <= MAX_CHARACTERS:
        return answer
    return f"{answer[:_PAGE_CHARACTERS]}\n[The rest is left out. For more, use show or diff.]"
