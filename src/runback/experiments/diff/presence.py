"""Says which keys, items or documents one value has and another lacks."""

from __future__ import annotations

from collections.abc import Iterator

from runback.core.compare.difference import canonical
from runback.core.values.nodes import Path, Tree, format_path, tag_of
from runback.query.formatting import shortened

_NAMING = ("id", "key", "name", "title", "source", "page_content", "text", "content")
_SHOWN = 3


def presence(then: Tree, now: Tree, whole: str) -> str | None:
    """Describes what only one of the values holds, or returns None. `whole` names the value."""
    sides = {"present then, missing now": (then, now), "missing then, present now": (now, then)}
    found = {phrase: list(_lacking(*pair, (), whole)) for phrase, pair in sides.items()}
    return (
        "; ".join(f"{_some(names)}: {phrase}" for phrase, names in found.items() if names) or None
    )


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more


def _plain(tree: Tree) -> Tree:
    return tree.get("value") if tag_of(tree) else tree


def _lacking(value: Tree, other: Tree, path: Path, whole: str) -> Iterator[str]:
    value, other = _plain(value), _plain(other)
    if type(value) is list and type(other) is list:
        there = {canonical(_identity(item)): item for item in other}
        for index, item in enumerate(value):
            name = _identity(item)
            key = canonical(name)
            if key in there:
                yield from _lacking(item, there[key], (*path, index), whole)
            else:
                yield label(name) + (f" in {format_path(path)}" if path else "")
    elif type(value) is dict and type(other) is dict:
        for name, item in value.items():
            yield from _lacking(item, other.get(name), (*path, name), whole)
    elif value is not None and other is None:
        yield format_path(path) or whole


def _identity(item: Tree) -> Tree:
    """Returns what names a document, so that a change of score does not make it a new one."""
    fields = _plain(item)
    if type(fields) is not dict:
        return fields
    return next((fields[name] for name in _NAMING if fields.get(name) not in (None, "")), fields)


def label(tree: Tree) -> str:
    return shortened(canonical(tree).decode(), 60)
